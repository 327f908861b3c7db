// The part of libcuda that einkern's two adapters use, on two stand-in devices. Every other function of cuda.h is
// generated, and answers "not supported". Launches run at once, so streams are only recorded, in the log.
#include <cuda.h>
#include <dlfcn.h>

#include <cstring>
#include <mutex>
#include <vector>

#include "machine.h"

struct CUctx_st { int device; };
struct CUmod_st { void* library; Region* shared; };
struct CUfunc_st { Kernel kernel; };
struct CUevent_st { CUstream stream; };

namespace {

constexpr int DEVICES = 2;
constexpr char IMAGE_PREFIX[] = "standin:";  // an image is this, then the path of a shared library

CUctx_st primary_contexts[DEVICES] = {{0}, {1}};
thread_local std::vector<CUcontext> contexts;
std::mutex mutex;
size_t bytes_left = size_t(1) << 33;
std::string call_log;

void record(const std::string& line) { call_log += line + "\n"; }
std::string number(CUstream stream) { return std::to_string(reinterpret_cast<size_t>(stream)); }

// As on a GPU, a kernel's fault is reported by every call after its launch.
#define IN_CONTEXT                                         \
  std::lock_guard<std::mutex> guard(mutex);                \
  if (contexts.empty()) return CUDA_ERROR_INVALID_CONTEXT; \
  if (!fault.empty()) return CUDA_ERROR_LAUNCH_FAILED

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
    case CUDA_ERROR_INVALID_IMAGE: return "device kernel image is invalid";
    case CUDA_ERROR_NOT_SUPPORTED: return "operation not supported";
    case CUDA_ERROR_LAUNCH_FAILED: return (failed = "unspecified launch failure: " + fault).c_str();
    default: return "invalid argument";
  }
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

void standin_clear_fault() { fault.clear(); }
size_t standin_set_free_bytes(size_t bytes) { std::swap(bytes, bytes_left); return bytes; }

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

// Memory.

CUresult cuMemAlloc(CUdeviceptr* address, size_t size) {
  IN_CONTEXT;
  if (!size) return CUDA_ERROR_INVALID_VALUE;
  if (size > bytes_left) return CUDA_ERROR_OUT_OF_MEMORY;
  bytes_left -= size;
  Region* region = new Region(nullptr, size, contexts.back()->device);
  allocations[region->begin] = region;
  record("allocate " + std::to_string(size));
  return give(address, reinterpret_cast<CUdeviceptr>(region->begin));
}

CUresult cuMemFree(CUdeviceptr address) {
  std::lock_guard<std::mutex> guard(mutex);
  auto found = allocations.extract(reinterpret_cast<char*>(address));
  if (!found) return CUDA_ERROR_INVALID_VALUE;
  bytes_left += found.mapped()->size;
  delete found.mapped();
  record("free");
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr address) {
  Region* region = allocation_at(reinterpret_cast<char*>(address), 1);
  if (!region || attribute != CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) return CUDA_ERROR_INVALID_VALUE;
  return give(static_cast<int*>(value), region->device);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr address, const void* from, size_t size, CUstream stream) {
  IN_CONTEXT;
  char* to = reinterpret_cast<char*>(address);
  Region* region = allocation_at(to, size);
  if (!region) return CUDA_ERROR_INVALID_VALUE;
  memcpy(to, from, size);
  note_host_write(*region, to, size);
  record("upload " + number(stream));
  return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr address, size_t size, CUstream stream) {
  IN_CONTEXT;
  const char* from = reinterpret_cast<char*>(address);
  Region* region = allocation_at(from, size);
  if (!region) return CUDA_ERROR_INVALID_VALUE;
  for (size_t n = 0; n < size; ++n)
    if (!region->history(from + n).write.time) return fault = "a copy of unwritten memory", CUDA_ERROR_LAUNCH_FAILED;
  memcpy(to, from, size);
  record("download " + number(stream));
  return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  if (!size) return CUDA_SUCCESS;
  return cuMemcpyHtoDAsync(to, reinterpret_cast<void*>(from), size, stream);
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, size_t size) { return cuMemcpyHtoDAsync(to, from, size, nullptr); }
CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, size_t size) { return cuMemcpyDtoHAsync(to, from, size, nullptr); }

// Kernels.

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  IN_CONTEXT;
  const char* text = static_cast<const char*>(image);
  void* library = strncmp(text, IMAGE_PREFIX, strlen(IMAGE_PREFIX)) ? nullptr : dlopen(text + strlen(IMAGE_PREFIX), RTLD_NOW);
  if (!library) return CUDA_ERROR_INVALID_IMAGE;
  char *begin, *end;
  reinterpret_cast<void (*)(char**, char**)>(dlsym(library, "standin_shared_memory"))(&begin, &end);
  return give(module, new CUmod_st{library, new Region(begin, end - begin, 0)});
}

CUresult cuModuleLoadDataEx(CUmodule* module, const void* image, unsigned count, CUjit_option* options, void** values) {
  for (unsigned n = 0; n < count; ++n)
    if (options[n] == CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES || options[n] == CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES) values[n] = nullptr;
  return cuModuleLoadData(module, image);
}

CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }
CUresult cuFuncSetBlockShape(CUfunction, int, int, int) { return CUDA_SUCCESS; }

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  void* entry = dlsym(module->library, ("standin_" + std::string(name)).c_str());
  if (!entry) return CUDA_ERROR_NOT_FOUND;
  return give(function, new CUfunc_st{{name, reinterpret_cast<void (*)(const char*, size_t)>(entry), module->shared}});
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned blocks_y, unsigned blocks_z, unsigned threads,
                        unsigned threads_y, unsigned threads_z, unsigned dynamic_shared, CUstream stream, void**, void** extra) {
  IN_CONTEXT;
  if (!blocks || blocks >> 31 || !threads || threads > 1024) return CUDA_ERROR_INVALID_VALUE;
  if (blocks_y * blocks_z * threads_y * threads_z != 1 || threads % 32 || dynamic_shared || !extra) return CUDA_ERROR_NOT_SUPPORTED;
  std::map<void*, void*> given;
  for (; *extra != CU_LAUNCH_PARAM_END; extra += 2) given[extra[0]] = extra[1];
  record("launch " + number(stream));
  launch(function->kernel, contexts.back()->device, blocks, threads, static_cast<char*>(given[CU_LAUNCH_PARAM_BUFFER_POINTER]),
         *static_cast<size_t*>(given[CU_LAUNCH_PARAM_BUFFER_SIZE]));
  return CUDA_SUCCESS;
}

// Streams.

CUresult cuStreamSynchronize(CUstream stream) {
  IN_CONTEXT;
  return record("synchronise " + number(stream)), CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* event, unsigned) { return give(event, new CUevent_st); }
CUresult cuEventDestroy(CUevent event) { return delete event, CUDA_SUCCESS; }
CUresult cuEventRecord(CUevent event, CUstream stream) { return give(&event->stream, stream); }

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
  IN_CONTEXT;
  return record("order " + number(event->stream) + " " + number(stream)), CUDA_SUCCESS;
}

// cuda-bindings finds every function through this one. cuda.h renames most of the above to their latest versions.
CUresult cuGetProcAddress(const char* name, void** function, int version, cuuint64_t, CUdriverProcAddressQueryResult* found) {
  static void* self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  *function = version < 13000 && !strcmp(name, "cuCtxGetDevice") ? dlsym(self, name) : nullptr;
  for (const char* suffix : {"_v4", "_v3", "_v2", ""})
    if (!*function) *function = dlsym(self, (std::string(name) + suffix).c_str());
  if (found) *found = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  return CUDA_SUCCESS;
}

}  // extern "C"
