// The part of libcuda that einkern and the tests use, on two stand-in devices. Every other function of cuda.h is
// generated, and answers "not supported".
#include <dlfcn.h>

#include <cstring>
#include <mutex>

#include "machine.h"
#include "streams.h"

struct CUctx_st { int device; };
struct CUmod_st { void* library; Region* shared; };  // with no library, it is einkern's PTX for assertions
struct CUfunc_st { Kernel kernel; int device; };

namespace {

constexpr int DEVICES = 2;
constexpr char CUBIN_PREFIX[] = "standin:", PTX_PREFIX[] = "standin ptx:";  // then the path of a shared library

CUctx_st primary_contexts[DEVICES] = {{0}, {1}};
thread_local std::vector<CUcontext> contexts;
std::recursive_mutex mutex;
size_t bytes_left = size_t(1) << 33;
std::map<const char*, size_t> pinned;
std::string call_log;
bool is_idle;

void record(const std::string& line) { call_log += line + "\n"; }
std::string number(CUstream stream) { return std::to_string(stream->number); }

#define TRY(call) \
  if (CUresult status = (call)) return status

// As on a GPU, a kernel's fault is reported by every call after it has run.
#define IN_CONTEXT                                         \
  std::lock_guard<std::recursive_mutex> guard(mutex);      \
  if (contexts.empty()) return CUDA_ERROR_INVALID_CONTEXT; \
  TRY(outcome())

#define ON(stream) \
  IN_CONTEXT;      \
  TRY(resolve(stream, contexts.back()->device))

CUresult outcome() { return fault.empty() ? CUDA_SUCCESS : CUDA_ERROR_LAUNCH_FAILED; }

template <typename T, typename U> CUresult give(T* place, U value) {
  *place = value;
  return CUDA_SUCCESS;
}

const char* describe(CUresult status) {
  static std::string failed;
  switch (status) {
    case CUDA_ERROR_OUT_OF_MEMORY: return "out of memory";
    case CUDA_ERROR_INVALID_DEVICE: return "invalid device ordinal";
    case CUDA_ERROR_INVALID_CONTEXT: return "invalid device context";
    case CUDA_ERROR_INVALID_HANDLE: return "invalid resource handle";
    case CUDA_ERROR_INVALID_IMAGE: return "device kernel image is invalid";
    case CUDA_ERROR_NOT_SUPPORTED: return "operation not supported";
    case CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED: return "operation not permitted when stream is capturing";
    case CUDA_ERROR_STREAM_CAPTURE_INVALIDATED: return "operation failed due to a previous error during capture";
    case CUDA_ERROR_STREAM_CAPTURE_ISOLATION: return "dependency created on uncaptured work in another stream";
    case CUDA_ERROR_STREAM_CAPTURE_IMPLICIT: return "operation would make the legacy stream depend on a capturing blocking stream";
    case CUDA_ERROR_LAUNCH_FAILED: return (failed = "unspecified launch failure: " + fault).c_str();
    default: return "invalid argument";
  }
}

char* pointer(CUdeviceptr address) { return reinterpret_cast<char*>(address); }

bool is_pinned(const void* address) {
  auto after = pinned.upper_bound(static_cast<const char*>(address));
  return after != pinned.begin() && (--after, address < after->first + after->second);
}

void write(char* to, const void* from, size_t size) {
  Region* region = allocation_at(to, size);
  if (!region) return void(fault = "a copy to freed memory");
  memcpy(to, from, size);
  note_host_write(*region, to, size);
}

void read(void* to, const char* from, size_t size) {
  Region* region = allocation_at(from, size);
  if (!region) return void(fault = "a copy of freed memory");
  for (size_t n = 0; n < size; ++n)
    if (!region->history(from + n).write.time) return void(fault = "a copy of unwritten memory");
  memcpy(to, from, size);
}

CUresult synchronise(CUstream stream) {
  TRY(stream->capture ? spoil(stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED) : check_unsafe_call());
  finish(stream->clock);
  return outcome();
}

// What runtime/cuda/assertion.ptx does.
void assert_passed(const char* parameters) {
  struct { const long long* outcome; long long passed; const char *message, *file, *function; int line; } given;
  memcpy(&given, parameters, offsetof(decltype(given), line) + sizeof given.line);
  if (*given.outcome != given.passed)
    fault = std::string(given.file) + ":" + std::to_string(given.line) + ": Assertion `" + given.message + "` failed";
}

}  // namespace

extern "C" {

// For the tests.

const char* standin_take_log() {
  static std::string taken;
  taken = std::move(call_log);
  call_log.clear();
  return taken.c_str();
}

// Runs all that is queued, and returns the fault, if there has been one.
const char* standin_reset() {
  std::lock_guard<std::recursive_mutex> guard(mutex);
  static std::string taken;
  finish_all();
  taken = std::move(fault);
  fault.clear();
  return taken.c_str();
}

size_t standin_set_free_bytes(size_t bytes) { std::swap(bytes, bytes_left); return bytes; }
void standin_set_idle(bool idle) { is_idle = idle; }  // launches then do nothing, and take no time
int standin_stream_number(CUstream stream) { return stream->number; }

// What a library's allocator may do to memory that it has taken back: at once, or after the work on `stream`.
void standin_poison(CUdeviceptr address, size_t size, bool waits, CUstream stream) {
  std::lock_guard<std::recursive_mutex> guard(mutex);
  Region* region = allocation_at(pointer(address), size);
  Work poison = [=] {
    memset(pointer(address), 0xff, size);
    for (size_t n = 0; n < size; ++n) region->history(pointer(address) + n) = {};
  };
  if (!waits) poison();
  else if (!resolve(stream, region->device)) enqueue(stream, poison);
}

// Devices and contexts.

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { return give(version, CUDA_VERSION); }
CUresult cuGetErrorString(CUresult status, const char** text) { return give(text, describe(status)); }
CUresult cuDeviceGetCount(int* count) { return give(count, DEVICES); }
CUresult cuDeviceGet(CUdevice* device, int n) { return n >= 0 && n < DEVICES ? give(device, n) : CUDA_ERROR_INVALID_DEVICE; }
CUresult cuDeviceComputeCapability(int* major, int* minor, CUdevice) { return give(major, 8), give(minor, 6); }

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) return give(value, 8);
  return give(value, attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR ? 6 : 0);
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) { return give(context, &primary_contexts[device]); }
CUresult cuDevicePrimaryCtxRelease(CUdevice) { return CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* active) { return give(flags, 0), give(active, 1); }
CUresult cuCtxGetCurrent(CUcontext* context) { return give(context, contexts.empty() ? nullptr : contexts.back()); }
CUresult cuCtxGetDevice(CUdevice* device) { return contexts.empty() ? CUDA_ERROR_INVALID_CONTEXT : give(device, contexts.back()->device); }
CUresult cuCtxPushCurrent(CUcontext context) { return contexts.push_back(context), CUDA_SUCCESS; }
CUresult cuCtxCreate(CUcontext* context, CUctxCreateParams*, unsigned, CUdevice device) { return cuCtxPushCurrent(*context = new CUctx_st{device}); }

CUresult cuCtxPopCurrent(CUcontext* context) {
  if (contexts.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  if (context) *context = contexts.back();
  return contexts.pop_back(), CUDA_SUCCESS;
}

CUresult cuCtxDetach(CUcontext context) {
  return !contexts.empty() && contexts.back() == context ? cuCtxPopCurrent(nullptr) : CUDA_SUCCESS;
}

CUresult cuCtxSynchronize() {
  IN_CONTEXT;
  TRY(check_no_capture());
  finish_all();
  return record("synchronise all"), outcome();
}

// Memory.

CUresult cuMemAlloc(CUdeviceptr* address, size_t size) {
  IN_CONTEXT;
  TRY(check_unsafe_call());
  if (!size) return CUDA_ERROR_INVALID_VALUE;
  if (size > bytes_left) return CUDA_ERROR_OUT_OF_MEMORY;
  bytes_left -= size;
  Region* region = new Region(nullptr, size, contexts.back()->device);
  allocations[region->begin] = region;
  record("allocate " + std::to_string(size));
  return give(address, reinterpret_cast<CUdeviceptr>(region->begin));
}

CUresult cuMemFree(CUdeviceptr address) {
  std::lock_guard<std::recursive_mutex> guard(mutex);
  TRY(check_unsafe_call());
  finish_all();
  auto found = allocations.extract(pointer(address));
  if (!found) return CUDA_ERROR_INVALID_VALUE;
  bytes_left += found.mapped()->size;
  delete found.mapped();
  record("free");
  return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void** address, size_t size, unsigned) {
  IN_CONTEXT;
  TRY(check_unsafe_call());
  pinned[static_cast<char*>(*address = malloc(size))] = size;
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr address) {
  Region* region = allocation_at(pointer(address), 1);
  if (!region || attribute != CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) return CUDA_ERROR_INVALID_VALUE;
  return give(static_cast<int*>(value), region->device);
}

// Pageable memory is read before the call returns, and pinned memory when the copy runs.
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t size, CUstream stream) {
  ON(stream);
  if (!allocation_at(pointer(to), size)) return CUDA_ERROR_INVALID_VALUE;
  if (is_pinned(from)) enqueue(stream, [=] { write(pointer(to), from, size); });
  else enqueue(stream, [=, copy = std::string(static_cast<const char*>(from), size)] { write(pointer(to), copy.data(), size); });
  return record("upload " + number(stream)), CUDA_SUCCESS;
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t size, CUstream stream) {
  ON(stream);
  if (!allocation_at(pointer(from), size)) return CUDA_ERROR_INVALID_VALUE;
  enqueue(stream, [=] { read(to, pointer(from), size); });
  record("download " + number(stream));
  return is_pinned(to) ? CUDA_SUCCESS : synchronise(stream);
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  ON(stream);
  if (size) enqueue(stream, [=] { write(pointer(to), pointer(from), size); });
  return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, size_t size) {
  IN_CONTEXT;
  TRY(check_unsafe_call());
  TRY(cuMemcpyHtoDAsync(to, from, size, nullptr));
  return is_pinned(from) ? cuStreamSynchronize(nullptr) : CUDA_SUCCESS;
}

CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, size_t size) {
  TRY(cuMemcpyDtoHAsync(to, from, size, nullptr));
  return cuStreamSynchronize(nullptr);
}

// Kernels.

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  IN_CONTEXT;
  TRY(check_unsafe_call());
  const char* text = static_cast<const char*>(image);
  if (strstr(text, ".entry einkern_assert")) return give(module, new CUmod_st{});
  const bool is_ptx = !strncmp(text, PTX_PREFIX, strlen(PTX_PREFIX));
  if (!is_ptx && strncmp(text, CUBIN_PREFIX, strlen(CUBIN_PREFIX))) return CUDA_ERROR_INVALID_IMAGE;
  void* library = dlopen(strchr(text, ':') + 1, RTLD_NOW);
  if (!library) return CUDA_ERROR_INVALID_IMAGE;
  char *begin, *end;
  reinterpret_cast<void (*)(char**, char**)>(dlsym(library, "standin_shared_memory"))(&begin, &end);
  record(is_ptx ? "load ptx" : "load cubin");
  return give(module, new CUmod_st{library, new Region(begin, end - begin, 0)});
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  IN_CONTEXT;
  void* entry = module->library ? dlsym(module->library, ("standin_" + std::string(name)).c_str()) : nullptr;
  if (module->library && !entry) return CUDA_ERROR_NOT_FOUND;
  Kernel kernel{name, reinterpret_cast<void (*)(const char*, size_t)>(entry), module->shared};
  return give(function, new CUfunc_st{kernel, contexts.back()->device});
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned blocks_y, unsigned blocks_z, unsigned threads,
                        unsigned threads_y, unsigned threads_z, unsigned dynamic_shared, CUstream stream, void**, void** extra) {
  if (is_idle) return CUDA_SUCCESS;
  ON(stream);
  const int device = contexts.back()->device;
  if (function->device != device || stream->device != device) return CUDA_ERROR_INVALID_HANDLE;
  if (!blocks || blocks >> 31 || !threads || threads > 1024) return CUDA_ERROR_INVALID_VALUE;
  if (blocks_y * blocks_z * threads_y * threads_z != 1 || dynamic_shared || !extra) return CUDA_ERROR_NOT_SUPPORTED;
  if (function->kernel.run && threads % 32) return CUDA_ERROR_NOT_SUPPORTED;
  std::map<void*, void*> given;
  for (; *extra != CU_LAUNCH_PARAM_END; extra += 2) given[extra[0]] = extra[1];
  const char* packed = static_cast<char*>(given[CU_LAUNCH_PARAM_BUFFER_POINTER]);
  std::vector<char> parameters(packed, packed + *static_cast<size_t*>(given[CU_LAUNCH_PARAM_BUFFER_SIZE]));
  enqueue(stream, [=] {
    if (function->kernel.run) launch(function->kernel, device, blocks, threads, parameters.data(), parameters.size());
    else assert_passed(parameters.data());
  });
  return record("launch " + number(stream)), CUDA_SUCCESS;
}

// Streams and events.

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  IN_CONTEXT;
  return give(stream, create_stream(contexts.back()->device, !(flags & CU_STREAM_NON_BLOCKING)));
}

CUresult cuStreamDestroy(CUstream stream) {
  ON(stream);
  return give(&stream->is_destroyed, true);
}

CUresult cuStreamSynchronize(CUstream stream) {
  ON(stream);
  return record("synchronise " + number(stream)), synchronise(stream);
}

CUresult cuEventCreate(CUevent* event, unsigned) { return give(event, new CUevent_st{}); }
CUresult cuEventDestroy(CUevent event) { return delete event, CUDA_SUCCESS; }

CUresult cuEventRecord(CUevent event, CUstream stream) {
  ON(stream);
  return give(event, CUevent_st{stream->number, stream->clock, stream->capture});
}

CUresult cuEventQuery(CUevent event) {
  IN_CONTEXT;
  TRY(event->capture ? spoil(event->capture, CUDA_ERROR_CAPTURED_EVENT) : check_unsafe_call());
  return is_finished(event->clock) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuEventSynchronize(CUevent event) {
  IN_CONTEXT;
  TRY(event->capture ? spoil(event->capture, CUDA_ERROR_CAPTURED_EVENT) : check_unsafe_call());
  finish(event->clock);
  return record("synchronise event"), outcome();
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
  ON(stream);
  return record("order " + std::to_string(event->stream) + " " + number(stream)), wait_for(stream, event);
}

// Graphs.

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) { return std::swap(*mode, capture_mode), CUDA_SUCCESS; }

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  ON(stream);
  if (stream->number <= 0 || stream->capture) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  return begin_capture(stream, mode), CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  IN_CONTEXT;
  return end_capture(stream, graph);
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* found) {
  IN_CONTEXT;
  const CUresult status = resolve(stream, contexts.back()->device);
  if (status == CUDA_ERROR_STREAM_CAPTURE_INVALIDATED) return give(found, CU_STREAM_CAPTURE_STATUS_INVALIDATED);
  return status ? status : give(found, stream->capture ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE);
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* ready, CUgraph graph, unsigned long long) {
  return give(ready, reinterpret_cast<CUgraphExec>(graph));
}

CUresult cuGraphLaunch(CUgraphExec ready, CUstream stream) {
  ON(stream);
  for (const Work& work : reinterpret_cast<CUgraph>(ready)->work) enqueue(stream, work);
  return CUDA_SUCCESS;
}

// cuda-bindings finds every function through this one. cuda.h renames most of the above to their latest versions, and
// declares later ones of these two, with other parameters.
CUresult cuGetProcAddress(const char* name, void** function, int version, cuuint64_t, CUdriverProcAddressQueryResult* found) {
  static void* self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  const bool is_plain = version < 13000 && (!strcmp(name, "cuCtxGetDevice") || !strcmp(name, "cuCtxSynchronize"));
  *function = is_plain ? dlsym(self, name) : nullptr;
  for (const char* suffix : {"_v4", "_v3", "_v2", ""})
    if (!*function) *function = dlsym(self, (std::string(name) + suffix).c_str());
  if (found) *found = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  return CUDA_SUCCESS;
}

}  // extern "C"
