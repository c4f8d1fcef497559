// Streams, events and capture. Work ends at once, unless a stream waits for a value in host memory.
#include <algorithm>
#include <thread>
#include <utility>

#include "tools/simulator/driver/state.h"

struct CUevent_st {
  CUcontext context;
  std::vector<CUstream> streams{};  // whose work it follows
};

namespace gpusim {
namespace {

constexpr Size kStreamSize = Size{560} << 10;

constinit thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

bool is_waiting(CUstream stream) {
  return stream->awaited != nullptr &&
         __atomic_load_n(stream->awaited, __ATOMIC_ACQUIRE) < stream->awaited_value;
}

void break_captures(CUresult code, auto is_affected) {
  bool is_any_broken = false;
  for (CUstream stream : state().capturing) {
    if (is_affected(*stream)) is_any_broken = stream->is_capture_broken = true;
  }
  require(!is_any_broken, code);
}

bool is_legacy(CUstream handle) { return handle == nullptr || handle == CU_STREAM_LEGACY; }

CUstream find_stream(CUstream handle) {
  if (!is_legacy(handle) && handle != CU_STREAM_PER_THREAD) {
    if (!state().streams.contains(handle)) fatal("a destroyed stream was used");
    return handle;
  }
  static auto* defaults = new std::map<std::pair<CUcontext, pthread_t>, CUstream_st>;
  CUstream stream = &(*defaults)[{current_context(), is_legacy(handle) ? pthread_t{} : pthread_self()}];
  stream->context = current_context();
  state().streams.insert(stream);
  return stream;
}

void observe_pools_and_graphs(CUstream stream) {
  for (Device& device : state().devices) device.graph_streams.erase(stream);
  observe_pools(stream);
}

void observe(CUstream stream) {
  for (const Address address : std::exchange(stream->queued_frees, {})) free_allocation(address);
  observe_pools_and_graphs(stream);
}

// Returns whether the stream is idle.
bool query(CUstream stream) {
  unsafe_call();
  break_captures(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, [&](CUstream_st& other) { return &other == stream; });
  return !is_waiting(stream);
}

std::vector<CUstream> current_streams(bool with_non_blocking) {
  std::vector<CUstream> streams;
  std::ranges::copy_if(state().streams, std::back_inserter(streams), [&](CUstream stream) {
    return stream->context == current_context() && (with_non_blocking || stream->is_blocking);
  });
  return streams;
}

// The legacy stream waits for every blocking stream of its context.
std::vector<CUstream> awaited_by(CUstream handle) {
  CUstream stream = stream_of(handle);
  return is_legacy(handle) ? current_streams(false) : std::vector{stream};
}

const std::vector<CUstream>& streams_before(CUevent event) {
  require(event != nullptr, CUDA_ERROR_INVALID_HANDLE);
  std::erase_if(event->streams, [](CUstream stream) {
    return !state().streams.contains(stream) || stream->capture != nullptr;
  });
  return event->streams;
}

CUresult synchronize(const char* symbol, auto list_streams, void (*finish)(CUstream) = observe) {
  for (bool is_idle = false;; std::this_thread::yield()) {
    const CUresult result = call(symbol, [&] {
      is_idle = std::ranges::all_of(list_streams(), query);
      if (is_idle) std::ranges::for_each(list_streams(), finish);
    });
    if (is_idle || result != CUDA_SUCCESS) return result;
  }
}

CUresult create(const char* symbol, CUstream* stream, unsigned flags) {
  return call(symbol, [&] {
    require(stream != nullptr);
    resize_implicit(current_context(), 0, kStreamSize);
    store(stream, new CUstream_st{current_context(), (flags & CU_STREAM_NON_BLOCKING) == 0});
    state().streams.insert(*stream);
  });
}

}  // namespace

CUstream stream_of(CUstream handle) {
  CUstream stream = find_stream(handle);
  if (is_legacy(handle)) {
    break_captures(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT,
                   [&](CUstream_st& other) { return other.is_blocking && other.context == stream->context; });
  }
  return stream;
}

void unsafe_call() {
  if (state().capturing.empty() || thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return;
  break_captures(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, [](CUstream_st& stream) {
    if (stream.capturing_thread == pthread_self())
      return stream.capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED;
    return stream.capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL &&
           thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
  });
}

}  // namespace gpusim

using namespace gpusim;

extern "C" {

CUresult cuStreamCreate(CUstream* stream, unsigned flags) { return create(__func__, stream, flags); }
CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int /*priority*/) {
  return create(__func__, stream, flags);
}

CUresult cuStreamDestroy_v2(CUstream stream) {
  return call(__func__, [&] {
    require(state().streams.erase(stream) != 0, CUDA_ERROR_INVALID_HANDLE);
    state().capturing.erase(stream);
    stream->queued_frees.clear();  // As on a card, these blocks then last as long as their context.
    observe(stream);
    if (stream->context->is_live) resize_implicit(stream->context, kStreamSize, 0);
    delete stream;
  });
}
CUresult cuStreamDestroy(CUstream stream) { return cuStreamDestroy_v2(stream); }

CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) {
  return call(__func__, [&] { store(context, find_stream(stream)->context); });
}

CUresult cuStreamWaitValue32_v2(CUstream handle, CUdeviceptr address, cuuint32_t value, unsigned /*flags*/) {
  return call(__func__, [&] {
    stream_of(handle)->awaited = reinterpret_cast<const std::uint32_t*>(address);  // NOLINT(*int-to-ptr)
    stream_of(handle)->awaited_value = value;
  });
}

CUresult cuStreamQuery(CUstream stream) {
  return call(__func__,
              [&] { require(std::ranges::all_of(awaited_by(stream), query), CUDA_ERROR_NOT_READY); });
}

CUresult cuStreamSynchronize(CUstream stream) {
  return synchronize(__func__, [&] { return awaited_by(stream); });
}
CUresult cuStreamSynchronize_ptsz(CUstream stream) { return cuStreamSynchronize(per_thread(stream)); }

CUresult cuCtxSynchronize() {
  return synchronize(__func__, [] { return current_streams(true); });
}

CUresult cuLaunchHostFunc(CUstream /*stream*/, CUhostFn function, void* data) {
  if (const int fault = injected_fault(__func__)) return static_cast<CUresult>(fault);
  function(data);
  return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* event, unsigned /*flags*/) {
  return call(__func__, [&] { store(event, new CUevent_st{current_context()}); });
}
CUresult cuEventDestroy_v2(CUevent event) {
  return call(__func__, [&] { delete event; });
}
CUresult cuEventRecord(CUevent event, CUstream stream) {
  return call(__func__, [&] {
    require(event != nullptr && event->context == stream_of(stream)->context, CUDA_ERROR_INVALID_HANDLE);
    event->streams = awaited_by(stream);
  });
}
CUresult cuEventQuery(CUevent event) {
  return call(__func__, [&] {
    require(std::ranges::none_of(streams_before(event), is_waiting), CUDA_ERROR_NOT_READY);
  });
}
// NVIDIA promises that this lets pools shrink, and nothing of plain blocks.
CUresult cuEventSynchronize(CUevent event) {
  return synchronize(__func__, [&] { return streams_before(event); }, observe_pools_and_graphs);
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  if (const int fault = injected_fault(__func__)) return static_cast<CUresult>(fault);
  std::swap(*mode, thread_mode);
  return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture_v2(CUstream handle, CUstreamCaptureMode mode) {
  return call(__func__, [&] {
    require(!is_legacy(handle), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    CUstream stream = find_stream(handle);
    require(state().capturing.insert(stream).second, CUDA_ERROR_ILLEGAL_STATE);
    stream->capture = new CUgraph_st;
    stream->capture_mode = mode;
    stream->capturing_thread = pthread_self();
    stream->is_capture_broken = false;
  });
}
CUresult cuStreamBeginCapture_v2_ptsz(CUstream stream, CUstreamCaptureMode mode) {
  return cuStreamBeginCapture_v2(per_thread(stream), mode);
}

CUresult cuStreamEndCapture(CUstream handle, CUgraph* graph) {
  return call(__func__, [&] {
    CUstream stream = find_stream(handle);
    require(state().capturing.erase(stream) != 0, CUDA_ERROR_ILLEGAL_STATE);
    std::unique_ptr<CUgraph_st> captured(std::exchange(stream->capture, nullptr));
    store(graph, stream->is_capture_broken ? nullptr : captured.release());
    require(!stream->is_capture_broken, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
  });
}
CUresult cuStreamEndCapture_ptsz(CUstream stream, CUgraph* graph) {
  return cuStreamEndCapture(per_thread(stream), graph);
}

CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus* status) {
  return call(__func__, [&] {
    CUstream stream = find_stream(handle);
    const auto open =
        stream->is_capture_broken ? CU_STREAM_CAPTURE_STATUS_INVALIDATED : CU_STREAM_CAPTURE_STATUS_ACTIVE;
    store(status, stream->capture != nullptr ? open : CU_STREAM_CAPTURE_STATUS_NONE);
  });
}

}  // extern "C"
