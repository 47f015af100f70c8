/* libcuda.so.1: contexts, memory, and streams that defer their work as long as possible. */
#include <pthread.h>

#include "stand_in.h"

#define PRIMARY ((CUcontext)0xC0)
#define CREATED ((CUcontext)0xC1)
#define POISON 0xDD

Controls controls;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

DEFINE_STUB(cuInit)
DEFINE_STUB(cuDevicePrimaryCtxRelease_v2)
DEFINE_STUB(cuEventDestroy_v2)
DEFINE_STUB(cuEventRecord)
DEFINE_STUB(cuEventSynchronize)
DEFINE_STUB(cuStreamDestroy_v2)
DEFINE_STUB(cuStreamWaitEvent)

int cuCtxGetDevice(int *device) { *device = controls.last_device; return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = controls.last_device = ordinal; return 0; }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDevicePrimaryCtxRetain(CUcontext *context) { *context = PRIMARY; return 0; }
int cuEventCreate(CUevent *event) { *event = (CUevent)0xE0; return 0; }
int cuGetErrorName(int error, const char **name) { *name = "STAND_IN_ERROR"; return 0; }
int cuGetErrorString(int error, const char **text) { return cuGetErrorName(error, text); }
int cuStreamGetCtx(CUstream stream, CUcontext *context) { *context = PRIMARY; return 0; }

int cuStreamCreate(CUstream *stream) {
    controls.report("the wrapper created a private stream, which races with the caller's");
    *stream = (CUstream)0xBAD;
    return 0;
}

int cuPointerGetAttribute(void *value, int attribute, CUdeviceptr pointer) {
    enum { OWNING_CONTEXT = 1, MEMORY_TYPE, DEVICE_POINTER };
    switch (attribute) {
    case OWNING_CONTEXT: *(CUcontext *)value = PRIMARY; break;
    case MEMORY_TYPE: *(int *)value = CU_MEMORYTYPE_DEVICE; break;
    case DEVICE_POINTER: *(CUdeviceptr *)value = pointer; break;
    default: *(int *)value = controls.last_device;
    }
    return 0;
}

/* Each thread has a stack of contexts, and starts in the primary one, as under PyTorch. */

static _Thread_local CUcontext contexts[64] = {PRIMARY};
static _Thread_local size_t top;

int cuCtxGetCurrent(CUcontext *context) { *context = contexts[top]; return 0; }
int cuCtxSetCurrent(CUcontext context) { contexts[top] = context; return 0; }

int cuCtxPushCurrent_v2(CUcontext context) {
    REQUIRE(top + 1 < sizeof contexts / sizeof *contexts, 1);
    contexts[++top] = context;
    return 0;
}

int cuCtxPopCurrent_v2(CUcontext *context) {
    REQUIRE(top > 0, 1);
    if (context) *context = contexts[top];
    top--;
    return 0;
}

int cuCtxCreate_v2(CUcontext *context) {
    controls.live_context_count++;
    return cuCtxPushCurrent_v2(*context = CREATED);
}

int cuCtxDestroy_v2(CUcontext context) {
    REQUIRE(context == CREATED, 1);
    controls.live_context_count--;
    return contexts[top] == context ? cuCtxPopCurrent_v2(NULL) : 0;
}

int is_in_primary_context(void) { return contexts[top] == PRIMARY; }

/* Memory. A freed block is poisoned and never reused, to expose a use after free. */

typedef struct Block {
    struct Block *next;
    size_t size;
    int freed;
    uint8_t bytes[];
} Block;

static Block *blocks;

static Block *find_block(const void *pointer) {
    const uint8_t *byte = pointer;
    for (Block *block = blocks; block; block = block->next)
        if (byte >= block->bytes && byte < block->bytes + block->size) return block;
    return NULL;
}

int is_freed(const void *pointer) {
    Block *block = find_block(pointer);
    return block && block->freed;
}

int cuMemAlloc_v2(void **pointer, size_t size) {
    Block *block = calloc(1, sizeof *block + size);
    block->size = size;
    memset(block->bytes, POISON, size);
    pthread_mutex_lock(&lock);
    block->next = blocks;
    blocks = block;
    pthread_mutex_unlock(&lock);
    *pointer = block->bytes;
    return 0;
}

int cuMemAllocPitch_v2(void **pointer, size_t *pitch, size_t width, size_t height) {
    *pitch = width + 256; /* Differs from the width, to expose confusing the two. */
    return cuMemAlloc_v2(pointer, *pitch * height);
}

int cuMemFree_v2(void *pointer) {
    if (!pointer) return 0;
    Block *block = find_block(pointer);
    REQUIRE(block && !block->freed, 1);
    block->freed = 1;
    memset(block->bytes, POISON, block->size);
    return 0;
}

int cuMemAllocAsync(void **pointer, size_t size) { return cuMemAlloc_v2(pointer, size); }

int cuMemFreeAsync(void *pointer, CUstream stream) {
    run_stream(stream);
    return cuMemFree_v2(pointer);
}

int cuMemGetAddressRange_v2(CUdeviceptr *base, size_t *size, CUdeviceptr pointer) {
    /* Torch's allocations are unknown here. */
    if (base) *base = pointer;
    if (size) *size = 1 << 30;
    return 0;
}

/* Copies. Host transfers are forbidden: raw frames must stay on the GPU. */

#define DEFINE_FORBIDDEN(name) \
    int name() { REQUIRE(!"a frame was copied to or from the host", 1); return 0; }
DEFINE_FORBIDDEN(cuMemcpyDtoH_v2)
DEFINE_FORBIDDEN(cuMemcpyDtoHAsync_v2)
DEFINE_FORBIDDEN(cuMemcpyHtoD_v2)

static int run_copy(const CUDA_MEMCPY2D *copy) {
    const uint8_t *from = (uint8_t *)copy->srcDevice;
    uint8_t *to = (uint8_t *)copy->dstDevice;
    REQUIRE(!is_freed(from) && !is_freed(to), 1);
    for (size_t row = 0; row < copy->Height; row++)
        memcpy(to + row * copy->dstPitch, from + row * copy->srcPitch, copy->WidthInBytes);
    return 0;
}

static struct { CUDA_MEMCPY2D copy; CUstream stream; size_t number; } queue[256];
static size_t queue_length, total_copy_count;

static int enqueue_copy(const CUDA_MEMCPY2D *copy, CUstream stream) {
    REQUIRE(copy->srcMemoryType == CU_MEMORYTYPE_DEVICE, 1);
    REQUIRE(copy->dstMemoryType == CU_MEMORYTYPE_DEVICE, 1);
    pthread_mutex_lock(&lock);
    int has_capacity = queue_length < sizeof queue / sizeof *queue;
    if (has_capacity) {
        queue[queue_length].copy = *copy;
        queue[queue_length].stream = stream;
        queue[queue_length++].number = total_copy_count++;
    }
    pthread_mutex_unlock(&lock);
    REQUIRE(has_capacity, 1);
    return 0;
}

/* From device to device, this call does not wait: the copy joins the default stream, where in
   training it queues behind the backward pass's kernels. */
int cuMemcpy2D_v2(const CUDA_MEMCPY2D *copy) { return enqueue_copy(copy, NULL); }

int cuMemcpy2DAsync_v2(const CUDA_MEMCPY2D *copy, CUstream stream) {
    REQUIRE(stream != NULL, 1);
    return enqueue_copy(copy, stream);
}

size_t get_total_copy_count(void) { return __atomic_load_n(&total_copy_count, __ATOMIC_RELAXED); }

int count_pending_copies(void) { return queue_length; }

void run_stream_until(CUstream stream, size_t copy_count) {
    size_t remaining_count = 0;
    pthread_mutex_lock(&lock);
    for (size_t index = 0; index < queue_length; index++) {
        if (queue[index].stream == stream && queue[index].number < copy_count)
            run_copy(&queue[index].copy);
        else queue[remaining_count++] = queue[index];
    }
    queue_length = remaining_count;
    pthread_mutex_unlock(&lock);
}

void run_stream(CUstream stream) { run_stream_until(stream, SIZE_MAX); }

int cuStreamSynchronize(CUstream stream) {
    run_stream(stream);
    return 0;
}
