// Streams, events and capture. Work is queued, and runs as late as CUDA's rules allow: when something waits for it.
#pragma once

#include <cuda.h>

#include <functional>
#include <map>
#include <memory>
#include <vector>

using Work = std::function<void()>;
using Clock = std::map<int, long>;  // for each stream's number, the last of its work that must be done

struct CUgraph_st {
  std::vector<Work> work;
  CUstream origin;
  CUstreamCaptureMode mode;
  bool is_spoiled;
};

struct CUstream_st {
  int number, device;
  bool is_blocking, is_destroyed;
  Clock clock;
  CUgraph capture;
};

struct CUevent_st {
  int stream;
  Clock clock;
  CUgraph capture;
};

extern thread_local CUstreamCaptureMode capture_mode;

CUstream create_stream(int device, bool is_blocking);
CUresult resolve(CUstream& stream, int device);  // from a handle, which may name a default stream

void enqueue(CUstream stream, Work work);
CUresult wait_for(CUstream stream, CUevent event);
void finish(const Clock& clock);
void finish_all();
bool is_finished(const Clock& clock);

CUgraph begin_capture(CUstream stream, CUstreamCaptureMode mode);
CUresult end_capture(CUstream stream, CUgraph* graph);
CUresult spoil(CUgraph capture, CUresult status);
CUresult check_unsafe_call();  // such as an allocation, which a capture forbids unless this thread is relaxed
CUresult check_no_capture();
