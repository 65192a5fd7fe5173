/* Stands in for libcuda, over host memory. NVIDIA's own header gives each function its symbol and its signature. */
#include <cuda.h>
#include <string.h>

int mappings;        /* that are open */
CUstream last_stream;
CUresult refusal;    /* of cuIpcOpenMemHandle, if set */

/* At the handle's end, which arrives only if all of it does. */
#define ADDRESS_IN(handle) ((handle).reserved + CU_IPC_HANDLE_SIZE - sizeof(CUdeviceptr))

static CUdeviceptr mapped;

CUresult cuIpcGetMemHandle(CUipcMemHandle *handle, CUdeviceptr address) {
    if (!address) return CUDA_ERROR_INVALID_VALUE;
    memcpy(ADDRESS_IN(*handle), &address, sizeof address);
    return CUDA_SUCCESS;
}

CUresult cuIpcOpenMemHandle(CUdeviceptr *address, CUipcMemHandle handle, unsigned int flags) {
    if (refusal) return refusal;
    if (flags != CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS) return CUDA_ERROR_INVALID_VALUE;
    memcpy(&mapped, ADDRESS_IN(handle), sizeof mapped);
    *address = mapped;
    mappings++;
    return CUDA_SUCCESS;
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address) {
    if (address != mapped) return CUDA_ERROR_INVALID_VALUE;
    mappings--;
    return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr destination, CUdeviceptr source, size_t size, CUstream stream) {
    if (!mappings) return CUDA_ERROR_INVALID_VALUE;
    memcpy((void *)destination, (void *)source, size);
    last_stream = stream;
    return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char **name) {
    *name = error == CUDA_ERROR_PEER_ACCESS_UNSUPPORTED ? "CUDA_ERROR_PEER_ACCESS_UNSUPPORTED" : NULL;
    return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
