// Takes GPU memory until it is refused. It finds the driver as the CUDA runtime does, with dlopen and dlsym.
// With --probe, it only tells by its exit status whether CUDA starts.
// With --hold, it keeps the memory until its input ends, so that gpuguard top has something to show.
#include <cuda.h>
#include <dlfcn.h>

#include <cstdio>
#include <string_view>

#define FIND(library, symbol) reinterpret_cast<decltype(&(symbol))>(dlsym(library, #symbol))

int main(int argc, char** argv) {
  constexpr std::size_t kStep = std::size_t{128} << 20;
  void* driver = dlopen("libcuda.so.1", RTLD_NOW);
  CUcontext context = nullptr;
  if (driver == nullptr || FIND(driver, cuInit)(0) != CUDA_SUCCESS ||
      FIND(driver, cuDevicePrimaryCtxRetain)(&context, 0) != CUDA_SUCCESS) {
    std::puts("fill_card: CUDA did not start");
    return 1;
  }
  if (argc > 1 && std::string_view(argv[1]) == "--probe") return 0;

  std::size_t total = 0;
  FIND(driver, cuCtxSetCurrent)(context);
  FIND(driver, cuDeviceTotalMem_v2)(&total, 0);
  std::printf("fill_card: the card has %zu MiB\n", total >> 20);
  std::fflush(stdout);

  std::size_t taken = 0;
  for (CUdeviceptr block = 0; FIND(driver, cuMemAlloc_v2)(&block, kStep) == CUDA_SUCCESS;) taken += kStep;
  std::printf("fill_card: out of memory after %zu MiB\n", taken >> 20);
  std::fflush(stdout);
  if (argc > 1 && std::string_view(argv[1]) == "--hold") std::getchar();
}
