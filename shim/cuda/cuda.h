// The driver and NVML, with the questions that gpuguard asks them most.
#pragma once

#include <exception>
#include <optional>

#include "diagnosis/nvml/reader.h"
#include "policy/base/lazy.h"
#include "shim/cuda/driver.h"
#include "shim/events/events.h"

namespace gpuguard {

// Thrown when a call cannot be counted because one of ours failed. The hook returns the code.
struct OwnCallFailed : std::exception {
  explicit OwnCallFailed(CUresult failure) : code(failure) {}
  CUresult code;
};

// Whether one of our own calls succeeded. Throws OwnCallFailed unless the program's call is bound to fail
// too.
bool answered(CUresult code);

// Each library is looked for at first need, since a program may use one of them alone.
class Cuda {
 public:
  Cuda() = default;
  explicit Cuda(std::unique_ptr<Driver> driver) {
    driver_.get([&] { return std::move(driver); }, [](Driver&) {});
  }

  const Driver& driver() { return driver_.get(); }
  const NvmlCalls& nvml_calls() {
    return nvml_calls_.get(load_nvml, [](NvmlCalls&) {});
  }
  // The first call starts NVML.
  const NvmlReader& nvml() {
    return nvml_.get([&] { return std::make_unique<NvmlReader>(nvml_calls()); }, [](NvmlReader&) {});
  }
  [[nodiscard]] bool has_started_nvml() const { return nvml_.peek() != nullptr; }

  // By NVML, which needs no context.
  std::optional<Bytes> free_memory(const std::string& uuid);

  // "" and 0 if the driver does not say.
  std::string uuid_of(CUdevice device);
  Bytes attribute_of(CUdevice device, CUdevice_attribute attribute);
  // Nothing if the driver knows no such device. The NVML index is left unknown. Throws OwnCallFailed.
  std::optional<CardFacts> facts_of(CUdevice device);

  // Null if this thread has none.
  CUcontext current_handle() {
    CUcontext handle = nullptr;
    driver().cuCtxGetCurrent(&handle);
    return handle;
  }
  bool is_current(CUdevice device);
  // The driver's own figures, if this thread's context is on that device.
  std::optional<MemoryFigures> real_figures(CUdevice device);
  // Of the current context. 0 if the driver does not say.
  Bytes stack_size();
  bool is_capturing(CUstream stream);

 private:
  static std::unique_ptr<NvmlCalls> load_nvml();

  OwnedLazy<Driver> driver_;
  OwnedLazy<NvmlCalls> nvml_calls_;
  OwnedLazy<NvmlReader> nvml_;
};

// Makes a context current for as long as it lives. Null changes nothing.
class CurrentContext {
 public:
  CurrentContext(Cuda& cuda, CUcontext handle)
      : driver_(cuda.driver()),
        is_pushed_(handle != nullptr && handle != cuda.current_handle() &&
                   driver_.cuCtxPushCurrent_v2(handle) == CUDA_SUCCESS) {}
  CurrentContext(const CurrentContext&) = delete;
  CurrentContext& operator=(const CurrentContext&) = delete;
  ~CurrentContext() {
    CUcontext popped = nullptr;
    if (is_pushed_) driver_.cuCtxPopCurrent_v2(&popped);
  }

 private:
  const Driver& driver_;
  bool is_pushed_;
};

// Lets this thread make calls that a capture in global mode would count as unsafe.
class RelaxedCapture {
 public:
  explicit RelaxedCapture(Cuda& cuda, bool is_needed = true)
      : driver_(cuda.driver()),
        is_swapped_(is_needed && driver_.cuThreadExchangeStreamCaptureMode(&mode_) == CUDA_SUCCESS) {}
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;
  ~RelaxedCapture() {
    if (is_swapped_) driver_.cuThreadExchangeStreamCaptureMode(&mode_);
  }

 private:
  const Driver& driver_;
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
  bool is_swapped_;
};

}  // namespace gpuguard
