// Enough of libcudart for a CUDA build of PyTorch to run its allocator, streams and graphs on the stand-in.
// PyTorch's own kernels cannot run here, and are skipped: only its copies move data.
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstring>

namespace {

thread_local int device;

// As in CUDA's runtime, a call runs in the primary context of the thread's device.
template <typename Call> cudaError_t on_device(Call call) {
  CUcontext context;
  cuDevicePrimaryCtxRetain(&context, device);
  cuCtxPushCurrent(context);
  const CUresult status = call();
  cuCtxPopCurrent(nullptr);
  return cudaError_t(status);
}

CUdeviceptr address(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

}  // namespace

#define AS(call) { return on_device([&] { return call; }); }
#define DOES(statement) { statement; return cudaSuccess; }

extern "C" {

cudaError_t cudaGetLastError() DOES()
cudaError_t cudaPeekAtLastError() DOES()
cudaError_t cudaDriverGetVersion(int* version) DOES(*version = CUDA_VERSION)
cudaError_t cudaGetDeviceCount(int* count) AS(cuDeviceGetCount(count))
cudaError_t cudaGetDevice(int* found) DOES(*found = device)
cudaError_t cudaSetDevice(int wanted) DOES(device = wanted)
cudaError_t cudaDeviceSynchronize() AS(cuCtxSynchronize())
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) DOES(*can = 0)
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) DOES(*least = 0; *greatest = -1)

const char* cudaGetErrorString(cudaError_t status) {
  const char* text;
  return cuGetErrorString(CUresult(status), &text), text;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* found, int) {
  *found = {};
  strcpy(found->name, "stand-in");
  found->major = 8, found->minor = 6, found->warpSize = 32, found->multiProcessorCount = 1;
  found->maxThreadsPerBlock = found->maxThreadsPerMultiProcessor = 1024, found->totalGlobalMem = size_t(1) << 33;
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) DOES(*free = *total = size_t(1) << 33)
cudaError_t cudaMalloc(void** found, size_t size) AS(cuMemAlloc(reinterpret_cast<CUdeviceptr*>(found), size))
cudaError_t cudaFree(void* memory) AS(memory ? cuMemFree(address(memory)) : CUDA_SUCCESS)
cudaError_t cudaHostAlloc(void** found, size_t size, unsigned flags) AS(cuMemHostAlloc(found, size, flags))

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind kind, cudaStream_t stream) AS(
    kind == cudaMemcpyHostToDevice   ? cuMemcpyHtoDAsync(address(to), from, size, stream)
    : kind == cudaMemcpyDeviceToHost ? cuMemcpyDtoHAsync(to, address(from), size, stream)
                                     : cuMemcpyDtoDAsync(address(to), address(from), size, stream))

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int) AS(cuStreamCreate(stream, flags))
cudaError_t cudaStreamSynchronize(cudaStream_t stream) AS(cuStreamSynchronize(stream))
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) AS(cuStreamWaitEvent(stream, event, flags))
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) AS(cuEventCreate(event, flags))
cudaError_t cudaEventDestroy(cudaEvent_t event) AS(cuEventDestroy(event))
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) AS(cuEventRecord(event, stream))
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) AS(cuEventRecord(event, stream))
cudaError_t cudaEventQuery(cudaEvent_t event) AS(cuEventQuery(event))
cudaError_t cudaEventSynchronize(cudaEvent_t event) AS(cuEventSynchronize(event))

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) AS(
    cuThreadExchangeStreamCaptureMode(reinterpret_cast<CUstreamCaptureMode*>(mode)))
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) AS(
    cuStreamBeginCapture(stream, CUstreamCaptureMode(mode)))
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) AS(cuStreamEndCapture(stream, graph))
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) AS(
    cuStreamIsCapturing(stream, reinterpret_cast<CUstreamCaptureStatus*>(status)))

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t*, const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
  if (id) *id = 1;
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t*, size_t* count) DOES(*count = 1)
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* ready, cudaGraph_t graph, unsigned long long flags) AS(
    cuGraphInstantiateWithFlags(ready, graph, flags))
cudaError_t cudaGraphLaunch(cudaGraphExec_t ready, cudaStream_t stream) AS(cuGraphLaunch(ready, stream))
cudaError_t cudaGraphDestroy(cudaGraph_t) DOES()
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t) DOES()

// What `kernel<<<...>>>()` begins with. A status other than 0 skips the launch.
unsigned __cudaPushCallConfiguration(dim3, dim3, size_t, CUstream_st*) { return 1; }

}  // extern "C"
