/* Enough of CUDA for ONNX Runtime to place and check nodes with no GPU. No kernel computes.
   "Device" memory is the host's. Every call that is not here succeeds, and does nothing. */

#include <stdlib.h>
#include <string.h>

#define MEMORY (16UL << 30)

/* The start of cudaDeviceProp, as CUDA 13 lays it out. */
struct properties {
    char name[256], uuid[16], luid[8];
    unsigned node_mask;
    size_t memory, shared_memory;
    int registers, warp;
    size_t pitch;
    int threads, block[3], grid[3];
    size_t constant_memory;
    int major, minor;
    size_t alignments[2];
    int processors;
};

int cudaGetDeviceProperties(struct properties *out, int device) {
    memset(out, 0, 1008);
    *out = (struct properties){
        "stand-in", .memory = MEMORY, .shared_memory = 48 << 10, .warp = 32, .threads = 1024,
        .block = {1024, 1024, 64}, .grid = {0x7fffffff, 65535, 65535}, .major = 8,
        .processors = 108};
    return 0;
}

static __thread int current;
int cudaSetDevice(int device) { current = device; return 0; }
int cudaGetDevice(int *device) { *device = current; return 0; }
int cudaGetDeviceCount(int *count) { *count = 2; return 0; }
int cuDeviceGetCount(int *count) { return cudaGetDeviceCount(count); }
int cuDeviceTotalMem_v2(size_t *size, int device) { *size = MEMORY; return 0; }
int cudaMemGetInfo(size_t *left, size_t *all) { *left = *all = MEMORY; return 0; }
int cudaRuntimeGetVersion(int *version) { *version = 13000; return 0; }
int cudaDriverGetVersion(int *version) { return cudaRuntimeGetVersion(version); }

int cudaDeviceGetAttribute(int *value, int attribute, int device) {
    enum { PROCESSORS = 16, MAJOR = 75, MINOR = 76 };
    *value = attribute == PROCESSORS ? 108 : attribute == MAJOR ? 8 : attribute == MINOR ? 0 : 98304;
    return 0;
}

int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks) { *blocks = 1; return 0; }
int cudaStreamIsCapturing(void *stream, int *status) { *status = 0; return 0; }
int cudaStreamCreateWithFlags(void **stream) { *stream = &current; return 0; }
int cublasCreate_v2(void **handle) { *handle = &current; return 0; }
int cublasLtCreate(void **handle) { *handle = &current; return 0; }

int cudaMalloc(void **pointer, size_t size) {
    if (posix_memalign(pointer, 256, size)) return 2;
    memset(*pointer, 0, size);
    return 0;
}
int cudaMallocHost(void **pointer, size_t size) { return cudaMalloc(pointer, size); }
int cudaFree(void *pointer) { free(pointer); return 0; }
int cudaFreeHost(void *pointer) { return cudaFree(pointer); }
int cudaMemcpy(void *to, const void *from, size_t size) { memmove(to, from, size); return 0; }
int cudaMemcpyAsync(void *to, const void *from, size_t size) { return cudaMemcpy(to, from, size); }
