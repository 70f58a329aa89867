"""An unedited server is shipped with no GPU and no weights, and its replica compiles nothing."""

import pytest

from tests.extras.servers import models, replica, traffic

pytestmark = pytest.mark.skipif(not replica.SERVER, reason="needs vLLM or SGLang")
CASES = {
    "dense-h100": {},
    "fp8-h100": {"kind": "fp8"},
    "experts-h100": {"kind": "experts"},
    "hybrid-h100": {"kind": "hybrid"},
    "two-ranks-h100": {"ranks": 2},
    "dense-a100": {"device": "a100"},
    "dense-b200": {"device": "b200"},
}


@pytest.mark.parametrize("case", CASES)
def test_a_replica_serves_random_traffic_with_no_compiler(case, tmp_path, monkeypatch):
    for name, value in replica.OFFLINE.items():
        monkeypatch.setenv(name, value)
    (app := replica.Deployment(tmp_path, **CASES[case])).init()
    report = app.json("ship")
    assert report["replay"]["uncaptured"] == []

    models.add_weights(app.model)
    log, other_memory = app / "misses.jsonl", str(900 << 20)
    with app.replica(KBUNDLE_MISS_LOG=str(log), KBUNDLE_DRY_EXTRA_MEMORY=other_memory) as url:
        assert traffic.send_random(url, 500, seed=1) == 500
    assert '"reason":"miss"' not in (log.read_text() if log.exists() else "")
    assert not [*app.home.glob("TRITON_CACHE_DIR/**/*.cubin")]
