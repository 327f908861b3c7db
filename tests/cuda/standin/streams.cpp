#include "streams.h"

#include <algorithm>
#include <list>

#include "machine.h"

thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

namespace {

struct Queued {
  int stream;
  long serial;
  Work work;
};

std::list<Queued> queue;  // in the order of the calls, which no dependency contradicts
long last_serial;
int last_number;
CUstream_st default_streams[] = {{0, 0}, {-1, 1}};
std::vector<CUstream> streams;

void merge(Clock& into, const Clock& other) {
  for (auto [stream, serial] : other) into[stream] = std::max(into[stream], serial);
}

bool covers(const Clock& clock, const Queued& queued) {
  auto found = clock.find(queued.stream);
  return found != clock.end() && queued.serial <= found->second;
}

}  // namespace

// As a real driver does, it hands out the handle of a destroyed stream again.
CUstream create_stream(int device, bool is_blocking) {
  auto old = std::find_if(streams.begin(), streams.end(), [](CUstream stream) { return stream->is_destroyed; });
  CUstream stream = old == streams.end() ? streams.emplace_back(new CUstream_st) : *old;
  *stream = {++last_number, device, is_blocking};
  return stream;
}

CUresult resolve(CUstream& stream, int device) {
  CUstream legacy = &default_streams[device];
  if (stream && stream != CU_STREAM_LEGACY && stream != CU_STREAM_PER_THREAD) {
    if (!std::count(streams.begin(), streams.end(), stream) || stream->is_destroyed) return CUDA_ERROR_INVALID_HANDLE;
    if (stream->is_blocking) merge(stream->clock, legacy->clock);
    return stream->capture && stream->capture->is_spoiled ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : CUDA_SUCCESS;
  }
  stream = legacy;
  for (CUstream other : streams) {
    if (!other->is_blocking || other->device != device) continue;
    if (other->capture) return spoil(other->capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    merge(legacy->clock, other->clock);
  }
  return CUDA_SUCCESS;
}

void enqueue(CUstream stream, Work work) {
  if (stream->capture) stream->capture->work.push_back(std::move(work));
  else queue.push_back({stream->number, stream->clock[stream->number] = ++last_serial, std::move(work)});
}

CUresult wait_for(CUstream stream, CUevent event) {
  if (stream->capture && stream->capture != event->capture) return spoil(stream->capture, CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
  if (event->capture && stream->number <= 0) return spoil(event->capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
  stream->capture = event->capture;
  merge(stream->clock, event->clock);
  return CUDA_SUCCESS;
}

void finish(const Clock& clock) {
  queue.remove_if([&](Queued& queued) {
    if (!covers(clock, queued)) return false;
    if (fault.empty()) queued.work();
    return true;
  });
}

void finish_all() {
  Clock all;
  for (const Queued& queued : queue) all[queued.stream] = queued.serial;
  finish(all);
}

bool is_finished(const Clock& clock) {
  return std::none_of(queue.begin(), queue.end(), [&](const Queued& queued) { return covers(clock, queued); });
}

CUgraph begin_capture(CUstream stream, CUstreamCaptureMode mode) { return stream->capture = new CUgraph_st{{}, stream, mode}; }

CUresult end_capture(CUstream stream, CUgraph* graph) {
  CUgraph capture = stream->capture;
  if (!capture || capture->origin != stream) return CUDA_ERROR_STREAM_CAPTURE_UNMATCHED;
  for (CUstream other : streams)
    if (other->capture == capture) other->capture = nullptr;
  *graph = capture->is_spoiled ? nullptr : capture;
  return capture->is_spoiled ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : CUDA_SUCCESS;
}

CUresult spoil(CUgraph capture, CUresult status) {
  capture->is_spoiled = true;
  return status;
}

CUresult check_unsafe_call() {
  for (CUstream stream : streams)
    if (stream->capture && stream->capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED && capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED)
      return spoil(stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  return CUDA_SUCCESS;
}

CUresult check_no_capture() {
  for (CUstream stream : streams)
    if (stream->capture) return spoil(stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  return CUDA_SUCCESS;
}
