/* User objects, by which a program learns that a graph and all made from it have gone. */
#include "double.h"

typedef struct {
    Object object;
    CUhostFn destroy;
    void *pointer;
    unsigned references;
} UserObject;

CUresult cuUserObjectCreate(CUuserObject *handle, void *pointer, CUhostFn destroy,
                            unsigned references, unsigned flags) {
    ENTER();
    REQUIRE(destroy && references && flags == CU_USER_OBJECT_NO_DESTRUCTOR_SYNC,
            CUDA_ERROR_INVALID_VALUE);
    UserObject *made = create(USER_OBJECT, sizeof *made, NULL, NULL);
    made->destroy = destroy;
    made->pointer = pointer;
    made->references = references;
    *handle = made->object.handle;
    return CUDA_SUCCESS;
}

CUresult cuGraphRetainUserObject(CUgraph graph_handle, CUuserObject handle, unsigned count,
                                 unsigned flags) {
    ENTER();
    Graph *graph = find(graph_handle, GRAPH);
    UserObject *object = find(handle, USER_OBJECT);
    REQUIRE(graph && object && count, CUDA_ERROR_INVALID_VALUE);
    if (!(flags & CU_GRAPH_USER_OBJECT_MOVE)) object->references += count;
    while (count--)
        append(&graph->user_objects, object);
    return CUDA_SUCCESS;
}

List share_user_objects(const List *held) {
    List copy = {0};
    EACH (UserObject, object, *held) {
        object->references++;
        append(&copy, object);
    }
    return copy;
}

void release_user_objects(const List *held) {
    EACH (UserObject, object, *held) {
        if (--object->references) continue;
        object->object.destroyed = true;
        object->destroy(object->pointer);
    }
}
