// The program that doctor runs when it is given none. It prints a line before and after each step.
#include <cuda.h>
#include <dlfcn.h>
#include <fmt/format.h>

#include "tools/cli/commands.h"

#define FIND(library, symbol) reinterpret_cast<decltype(&(symbol))>(dlsym(library, #symbol))

namespace gpuguard::cli {
namespace {

void say(const char* step, const char* state, const std::string& detail = "") {
  fmt::print("{}\t{}\t{}\n", step, state, detail);
  std::fflush(stdout);
}

// `attempt` returns a status code, and may fill in the detail.
void step(const char* name, auto attempt) {
  say(name, "hung");
  std::string detail;
  const int code = attempt(detail);
  say(name, code == 0 ? "ok" : "failed",
      code == 0 || !detail.empty() ? detail : fmt::format("code {}", code));
  if (code != 0) throw CLI::RuntimeError(1);
}

void try_cudnn() {
  void* cudnn = nullptr;
  for (int major = 9; major >= 5 && cudnn == nullptr; --major) {
    const std::string name = fmt::format("libcudnn.so.{}", major);
    cudnn = dlopen(name.c_str(), RTLD_NOW);
    if (cudnn == nullptr && !std::string_view(dlerror()).starts_with(name + ": cannot open")) {
      step("cudnn", [&](std::string& detail) { return (detail = name + " does not load", 1); });
    }
  }
  if (cudnn == nullptr)
    return say("cudnn", "absent", "none on the library path; a framework may bring its own");
  step("cudnn", [&](std::string& detail) {
    void* handle = nullptr;
    const int code = reinterpret_cast<int (*)(void**)>(dlsym(cudnn, "cudnnCreate"))(&handle);
    if (code == 0)
      detail =
          fmt::format("version {}", reinterpret_cast<std::size_t (*)()>(dlsym(cudnn, "cudnnGetVersion"))());
    return code;
  });
}

void try_everything() {
  void* driver = nullptr;
  step("driver", [&](std::string& detail) -> int {
    driver = dlopen("libcuda.so.1", RTLD_NOW);
    if (driver == nullptr || FIND(driver, cuInit) == nullptr)
      return (detail = "libcuda.so.1 does not load", 1);
    int version = 0;
    const CUresult result = FIND(driver, cuInit)(0);
    if (result == CUDA_SUCCESS && FIND(driver, cuDriverGetVersion)(&version) == CUDA_SUCCESS) {
      detail = fmt::format("supports CUDA {}.{}", version / 1000, version % 1000 / 10);
    }
    return result;
  });
  step("context", [&](std::string& detail) {
    CUcontext context = nullptr;
    const CUresult result = FIND(driver, cuDevicePrimaryCtxRetain)(&context, 0);
    if (result == CUDA_SUCCESS) detail = "on GPU 0";
    return result != CUDA_SUCCESS ? result : FIND(driver, cuCtxSetCurrent)(context);
  });
  step("memory", [&](std::string& detail) {
    CUdeviceptr block = 0;
    const CUresult result = FIND(driver, cuMemAlloc_v2)(&block, std::size_t{1} << 20);
    if (result == CUDA_SUCCESS) detail = "1 MiB allocated";
    return result;
  });
  try_cudnn();
}

}  // namespace

void add_trial(CLI::App& app) { app.add_subcommand("trial")->group("")->callback(try_everything); }

}  // namespace gpuguard::cli
