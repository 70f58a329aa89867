"""Autograd, optimisers, autocast, attention and custom operators in a dry run."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from tests.extras.capture.scenarios import Group

a100 = Group(device="a100")
h100 = Group()


def launch(*tensors):
    """Asks of its arguments what a kernel's launcher does."""
    for tensor in tensors:
        assert tensor.is_cuda
        assert tensor.data_ptr()


class Kernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        launch(x, y := torch.empty_like(x))
        return y, torch.empty_like(x)

    @staticmethod
    def backward(ctx, dy, unused):
        dx = torch.empty(dy.shape, dtype=dy.dtype, device=dy.device)
        launch(*ctx.saved_tensors, dy, unused, dx, torch.tensor([1], device=dy.device))
        assert torch.zeros(1).is_cpu
        return dx


def network(width):
    return nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Dropout(), nn.LayerNorm(width))


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, device="cuda", requires_grad=True)


@a100
def test_a_custom_backward_sees_cuda_tensors_also_under_checkpointing():
    for width in (8, 1024):
        model = network(width).cuda()

        def block(x, model=model):
            return Kernel.apply(model(x))[0]

        for reentrant in (None, True, False):
            x = leaf(4, width)
            x.register_hook(launch)
            y = block(x) if reentrant is None else checkpoint(block, x, use_reentrant=reentrant)
            y[:, 1:].max(-1).values.sum().backward()
            launch(x.grad, *(parameter.grad for parameter in model.parameters()))


@a100
def test_gradients_cross_back_to_the_side_that_they_came_from():
    host, there = torch.ones(2, requires_grad=True), leaf(2)
    (host.cuda() * 3).sum().backward()
    assert (host.grad.is_cpu, host.grad.tolist()) == (True, [3, 3])
    Kernel.apply(there)[0].cpu().sum().backward()
    launch(there.grad, *torch.autograd.grad((there * 2).sum(), there))


@a100
def test_optimisers_step_in_every_implementation():
    for width in (8, 1024):
        for options in ({}, {"foreach": False}, {"fused": True}, {"capturable": True}):
            model = network(width).to(0)
            optimiser = torch.optim.AdamW(model.parameters(), **options)
            for _ in range(2):
                model(leaf(4, width)).sum().backward()
                launch(nn.utils.clip_grad_norm_(model.parameters(), 1.0))
                optimiser.step()
                optimiser.zero_grad()
            launch(*(state["exp_avg"] for state in optimiser.state.values()))


@a100
def test_a_grad_scaler_takes_its_step():
    model, scaler = network(1024).cuda(), torch.amp.GradScaler()
    optimiser = torch.optim.SGD(model.parameters(), momentum=0.9)
    with torch.autocast("cuda"):
        loss = model(leaf(4, 1024)).sum()
    scaler.scale(loss).backward()
    scaler.step(optimiser)
    scaler.update()
    assert optimiser.state
    assert scaler.get_scale() == 65536


@a100
def test_autocast_follows_cudas_rules_and_leaves_the_host_alone():
    class InFloat(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
        def forward(ctx, x):
            return x @ x

    x, labels = leaf(8, 8), torch.zeros(8, dtype=torch.int64, device="cuda")
    for grad_mode in (torch.enable_grad, torch.inference_mode):
        with grad_mode(), torch.autocast("cuda", torch.bfloat16):
            low = F.linear(x, x)
            heads = x.view(1, 1, 8, 8)
            lows = [low, x @ x, low.relu(), F.scaled_dot_product_attention(heads, heads, heads)]
            lows += [low.sum(dtype=torch.bfloat16), nn.MultiheadAttention(8, 2).cuda()(x, x, x)[0]]
            highs = [low.softmax(-1), low.sum(), low**2, low.norm(), F.layer_norm(low, [8])]
            highs += [F.cross_entropy(low, labels), low.addcmul(x, x), InFloat.apply(low)]
            highs += [torch.ones(2, 2) @ torch.ones(2, 2)]
        assert {tensor.dtype for tensor in lows} == {torch.bfloat16}
        assert [x.dtype for x in highs] == [torch.float32] * len(highs), [x.dtype for x in highs]
    with torch.autocast("cuda"):
        (x @ x).sum().backward()
    assert (x.grad.dtype, x.grad.is_cuda, (x @ x).dtype) == (torch.float32, True, torch.float32)


@a100
def test_attention_takes_cudas_kernel_and_its_layout():
    def attend(dtype, kv_heads=4, **options):
        q, k, v = (leaf(2, 16, n, 64, dtype=dtype).transpose(1, 2) for n in (4, kv_heads, kv_heads))
        out = F.scaled_dot_product_attention(q, k, v, enable_gqa=True, **options)
        launch(out, *torch.autograd.grad(out.sum(), (q, k, v)))
        return out.grad_fn.name(), out.transpose(1, 2).is_contiguous()

    mask = torch.ones(16, 16, dtype=torch.bool, device="cuda")
    assert attend(torch.bfloat16, 2) == ("ScaledDotProductFlashAttentionBackward0", True)
    assert attend(torch.float32) == ("ScaledDotProductEfficientAttentionBackward0", True)
    assert "Efficient" in attend(torch.half, attn_mask=mask)[0]
    with sdpa_kernel(SDPBackend.MATH):
        assert not attend(torch.float32, 2, attn_mask=mask)[1]
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        assert attend(torch.half) == ("ScaledDotProductCudnnAttentionBackward0", True)
    host = torch.ones(1, 1, 2, 8)
    assert F.scaled_dot_product_attention(host, host, host).equal(host)


@a100
def test_common_layers_train():
    image = leaf(8, 16, 64, 64).contiguous(memory_format=torch.channels_last)
    assert nn.Conv2d(16, 16, 3).cuda()(image).is_contiguous(memory_format=torch.channels_last)
    for layer, x in (
        (nn.Sequential(nn.Conv2d(16, 8, 3), nn.BatchNorm2d(8), nn.MaxPool2d(2)), image),
        (nn.TransformerEncoderLayer(512, 8, batch_first=True), leaf(2, 16, 512)),
        (nn.LSTM(512, 512), leaf(3, 2, 512)),
        (nn.RMSNorm(512), leaf(1024, 512)),
        (nn.Embedding(4096, 512), torch.arange(9, device="cuda")),
    ):
        layer.cuda()(x)[0].sum().backward()
        launch(*(parameter.grad for parameter in layer.parameters()))


@h100
def test_operators_that_only_cuda_has_give_their_shapes():
    a = torch.zeros(32, 64, device="cuda").to(torch.float8_e4m3fn)
    scale = torch.ones((), device="cuda")
    product = torch._scaled_mm(a, a.t(), scale, scale, out_dtype=torch.bfloat16)
    assert (product.shape, product.dtype, product.is_cuda) == ((32, 32), torch.bfloat16, True)
    q = leaf(2, 16, 4, 64, dtype=torch.half)
    out, *_ = torch.ops.aten._flash_attention_forward(q, q, q, None, None, 16, 16, 0, True, False)
    assert (out.shape, out.is_cuda) == (q.shape, True)


@a100
def test_a_custom_operators_cuda_body_runs_inside_the_dry_run():
    ran = []

    @torch.library.custom_op("dry::double", mutates_args=(), device_types="cuda")
    def double(x: torch.Tensor) -> torch.Tensor:
        launch(x, y := torch.empty(x.shape, device=x.device), torch.tensor([1], device="cuda"))
        assert torch.zeros(1).is_cpu
        ran.append("cuda")
        return y

    @torch.library.custom_op("dry::ones", mutates_args=())
    def ones(n: int, device: torch.device) -> torch.Tensor:
        return torch.ones(n, device=device)

    double.register_kernel("cpu", lambda x: ran.append("cpu") or x * 2)
    double.register_autograd(lambda ctx, grad: double(grad))
    double(leaf(1 << 20)).sum().backward()
    with torch.inference_mode():
        torch.ops.dry.double(leaf(2))
    assert double(torch.ones(1)).item() == 2
    double.register_fake(lambda x: torch.empty_like(x))
    assert double(torch.ones(1, device="meta")).is_meta
    assert ran == ["cuda", "cuda", "cuda", "cpu"]
    launch(ones(2, torch.device("cuda")), ones(2, device=torch.device("cuda")))


@a100
def test_function_transforms_see_cuda_tensors():
    def loss(x):
        return (x * torch.ones(3, device=x.device)).sum()

    launch(torch.vmap(torch.func.grad(loss))(leaf(2, 3)))
