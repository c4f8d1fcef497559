// Memory with no allocation call, on each kind of machine.
#include <barrier>
#include <thread>

#include "tests/driver/paths.h"

namespace {

struct Machine {
  const char* name;
  const char* traits;
};

class Implicit : public Card, public testing::WithParamInterface<Machine> {
 protected:
  void SetUp() override {
    Card::SetUp();
    if (*GetParam().traits != '\0' && GetParam().traits != std::string_view("no-nvml")) {
      NEEDS_SIMULATOR();
    }
    setenv("GPUSIM_TRAITS", GetParam().traits, 1);
  }

  void expect_books_agree(Size within = tolerance()) const {
    EXPECT_NEAR(shown_free(), kLimit - std::min(kLimit, on_card()), within);
  }

  static void launch(const std::string& ptx) {
    CUmodule module = nullptr;
    CUfunction kernel = nullptr;
    ASSERT_CU(cuModuleLoadData(&module, ptx.c_str()));
    ASSERT_CU(cuModuleGetFunction(&kernel, module, "touch"));
    shown_free();  // so that it is not the load that has the launch measured
    ASSERT_CU(cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, nullptr, nullptr, nullptr));
    await_measurement();
  }

  static CUlibrary library_of(Size size) {
    CUlibrary library = nullptr;
    EXPECT_CU(
        cuLibraryLoadData(&library, ptx_with(size, 16).c_str(), nullptr, nullptr, 0, nullptr, nullptr, 0));
    return library;
  }

  static void await_measurement() { std::this_thread::sleep_for(std::chrono::milliseconds(120)); }

  static std::vector<CUstream> create_streams(std::size_t count) {
    std::vector<CUstream> streams(count);
    for (CUstream& stream : streams) EXPECT_CU(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    return streams;
  }
};

TEST_P(Implicit, EachContextCountsAndItsEndRefundsWhatTheDriverFrees) {
  setenv("GPUSIM_CONTEXT", "200M", 1);
  start();
  const Size free_at_start = shown_free();
  EXPECT_GT(on_card(), 0U);
  expect_books_agree();
  CUcontext second = nullptr;
  ASSERT_CU(cuCtxCreate(&second, nullptr, 0, 0));
  expect_books_agree();
  for (const char* name : {"plain", "managed", "array", "physical", "own_pool"}) {
    ASSERT_NE(path_named(name).take(64 * kMiB), nullptr) << name;
  }
  ASSERT_CU(cuCtxDestroy(second));
  expect_books_agree(tolerance_with_managed());
  EXPECT_NEAR(shown_free(), free_at_start - 128 * kMiB, tolerance());
}

TEST_P(Implicit, CodeAndLimitsLowerWhatRemains) {
  start();
  CUmodule module = nullptr;
  const Size before = on_card();
  ASSERT_CU(cuModuleLoadData(&module, ptx_with(200 * kMiB, 16).c_str()));
  expect_books_agree();
  ASSERT_CU(cuCtxSetLimit(CU_LIMIT_STACK_SIZE, 2 * kKiB));
  EXPECT_GT(on_card(), before + 64 * kMiB);
  expect_books_agree();
  ASSERT_CU(cuModuleUnload(module));
  ASSERT_CU(cuCtxSetLimit(CU_LIMIT_STACK_SIZE, kKiB));
  expect_books_agree();
}

TEST_P(Implicit, AStackThatDoesNotFitIsRefused) {
  start();
  ASSERT_NE(path_named("plain").take(kGiB), nullptr);
  EXPECT_REFUSED(cuCtxSetLimit(CU_LIMIT_STACK_SIZE, 32 * kKiB));
  EXPECT_LE(on_card(), kLimit);
  expect_books_agree();
}

TEST_P(Implicit, ALibraryCountsFromItsFirstUse) {
  start();
  const Size free_at_start = shown_free();
  CUlibrary library = library_of(200 * kMiB);
  CUmodule module = nullptr;
  expect_books_agree();
  ASSERT_CU(cuLibraryGetModule(&module, library));
  EXPECT_NEAR(shown_free(), free_at_start - 200 * kMiB, tolerance());
}

// This is how the CUDA runtime starts a kernel under lazy loading.
TEST_P(Implicit, CodeThatALaunchLoadsIsNoticed) {
  start();
  const Size free_at_start = shown_free();
  CUlibrary library = library_of(100 * kMiB);
  CUkernel kernel = nullptr;
  ASSERT_CU(cuLibraryGetKernel(&kernel, library, "touch"));
  ASSERT_CU(
      cuLaunchKernel(reinterpret_cast<CUfunction>(kernel), 1, 1, 1, 1, 1, 1, 0, nullptr, nullptr, nullptr));
  ASSERT_NE(path_named("plain").take(64 * kMiB), nullptr);
  await_measurement();
  EXPECT_NEAR(shown_free(), free_at_start - 164 * kMiB, tolerance());
}

TEST_P(Implicit, StreamsCountWhileTheyLive) {
  start();
  const Size before = on_card();
  const auto streams = create_streams(200);
  EXPECT_GT(on_card(), before + 64 * kMiB);
  expect_books_agree();
  for (CUstream stream : streams) ASSERT_CU(cuStreamDestroy(stream));
  await_measurement();
  expect_books_agree();
}

TEST_P(Implicit, ANeighbourIsNotTakenForStreams) {
  NEEDS_SIMULATOR();
  const Neighbour neighbour;
  neighbour.take(kGiB);
  start();
  const Size free_at_start = shown_free();
  neighbour.take(100 * kMiB);
  await_measurement();
  const auto streams = create_streams(200);
  await_measurement();
  EXPECT_EQ(shown_free(), free_at_start - 200 * (560 * kKiB));
  for (CUstream stream : streams) ASSERT_CU(cuStreamDestroy(stream));
  await_measurement();
  EXPECT_EQ(shown_free(), free_at_start);
  create_streams(1);
  neighbour.take(kGiB);
  await_measurement();
  EXPECT_NEAR(shown_free(), free_at_start, kMiB);
}

TEST_P(Implicit, LocalMemoryThatALaunchTakesIsNoticed) {
  start();
  const Size free_before = shown_free();
  launch(ptx_with(16, 4 * kKiB));
  EXPECT_LT(shown_free(), free_before - 128 * kMiB);
  expect_books_agree();
}

TEST_P(Implicit, TheHeapThatALaunchTakesIsNoticed) {
  start();
  const Size free_before = shown_free();
  ASSERT_CU(cuCtxSetLimit(CU_LIMIT_MALLOC_HEAP_SIZE, 256 * kMiB));
  launch(ptx_that_calls_malloc());
  EXPECT_LE(shown_free(), free_before - 256 * kMiB + tolerance());
  expect_books_agree();
}

TEST_P(Implicit, ABusyNeighbourCostsLittle) {
  NEEDS_SIMULATOR();
  const Neighbour neighbour;
  neighbour.take(6 * kGiB);
  start();
  const Size free_at_start = shown_free();
  EXPECT_GE(free_at_start, kLimit - 512 * kMiB);
  EXPECT_LE(free_at_start, kLimit - 300 * kMiB);
  neighbour.take(4 * kGiB);
  EXPECT_EQ(path_named("plain").take(kLimit), nullptr);
  EXPECT_EQ(shown_free(), free_at_start);
}

INSTANTIATE_TEST_SUITE_P(On, Implicit,
                         testing::Values(Machine{"this_machine", ""}, Machine{"a_container", "host-pids"},
                                         Machine{"wsl", "no-process-list,no-paging"},
                                         Machine{"a_jetson", "integrated"}, Machine{"mig", "mig"},
                                         Machine{"no_nvml", "no-nvml"}),
                         [](const auto& test) { return test.param.name; });

using Contexts = Card;

TEST_F(Contexts, ThePrimaryOneIsChargedOnceUntilItsLastRelease) {
  setenv("GPUSIM_TRAITS", "no-nvml", 1);
  start();
  const Size free_at_start = shown_free();
  ASSERT_CU(cuDevicePrimaryCtxRetain(&context_, 0));
  ASSERT_NE(path_named("plain").take(kGiB), nullptr);
  // The CUDA runtime still asks for this form.
  const auto release = resolved<CUresult (*)(CUdevice)>("cuDevicePrimaryCtxRelease", 7000);
  ASSERT_CU(release(0));
  EXPECT_NEAR(shown_free(), free_at_start - kGiB, tolerance());
  ASSERT_CU(release(0));
  ASSERT_CU(cuDevicePrimaryCtxRetain(&context_, 0));
  EXPECT_NEAR(shown_free(), free_at_start, tolerance());
}

TEST_F(Contexts, RacingReleasesRefundWhicheverIsLast) {
  NEEDS_SIMULATOR();
  setenv("GPUSIM_TRAITS", "no-nvml", 1);
  start_without_context();
  for (int round = 0; round < 500 && !HasFailure(); ++round) {
    for (int holder = 0; holder < 2; ++holder) ASSERT_CU(cuDevicePrimaryCtxRetain(&context_, 0));
    std::barrier together(2);
    const auto release = [&] {
      together.arrive_and_wait();
      EXPECT_CU(cuDevicePrimaryCtxRelease(0));
    };
    std::thread other(release);
    release();
    other.join();
    const Free everything = path_named("physical").take(kLimit);
    ASSERT_NE(everything, nullptr);
    everything();
  }
}

TEST_F(Contexts, AResetRefundsAllButPoolsAndVirtualMemory) {
  start();
  const Size free_at_start = shown_free();
  for (const char* name : {"plain", "physical", "own_pool"})
    ASSERT_NE(path_named(name).take(256 * kMiB), nullptr);
  ASSERT_CU(cuDevicePrimaryCtxReset(0));
  ASSERT_CU(cuDevicePrimaryCtxRetain(&context_, 0));
  EXPECT_NEAR(shown_free(), free_at_start - 512 * kMiB, tolerance());
}

TEST_F(Contexts, AGreenContextKeepsThePrimaryOneAlive) {
  NEEDS_SIMULATOR();
  start();
  CUgreenCtx green = nullptr;
  ASSERT_CU(cuGreenCtxCreate(&green, nullptr, 0, CU_GREEN_CTX_DEFAULT_STREAM));
  ASSERT_NE(path_named("plain").take(kGiB), nullptr);
  ASSERT_CU(cuDevicePrimaryCtxRelease(0));
  EXPECT_EQ(path_named("physical").take(kGiB), nullptr);
  ASSERT_CU(cuGreenCtxDestroy(green));
  EXPECT_NE(path_named("physical").take(kLimit), nullptr);
}

TEST_F(Contexts, ADetachRefundsOnlyAtTheLastReference) {
  NEEDS_SIMULATOR();
  start_without_context();
  ASSERT_CU(cuCtxCreate(&context_, nullptr, 0, 0));
  ASSERT_CU(resolved<PFN_cuCtxAttach_v2000>("cuCtxAttach", 2000)(&context_, 0));
  const auto detach = resolved<PFN_cuCtxDetach_v2000>("cuCtxDetach", 2000);
  ASSERT_NE(path_named("plain").take(kGiB), nullptr);
  ASSERT_CU(detach(context_));
  EXPECT_EQ(path_named("physical").take(kGiB), nullptr);
  ASSERT_CU(detach(context_));
  EXPECT_NE(path_named("physical").take(kLimit), nullptr);
}

TEST_F(Contexts, OneMadeBehindOurBackIsChargedAtItsFirstUse) {
  start_without_context();
  ASSERT_CU(reinterpret_cast<PFN_cuDevicePrimaryCtxRetain_v7000>(
      unguarded("libcuda.so.1", "cuDevicePrimaryCtxRetain"))(&context_, 0));
  ASSERT_CU(cuCtxSetCurrent(context_));
  EXPECT_NEAR(shown_free(), kLimit - on_card(), tolerance());
}

TEST_F(Contexts, ALimitTooSmallForOneSaysSo) {
  setenv("GPUGUARD_LIMIT", "16M", 1);
  start();
  EXPECT_THAT(log(), testing::HasSubstr("too small for a CUDA context"));
  EXPECT_EQ(shown_free(), 0U);
  EXPECT_EQ(shown_total(), 16 * kMiB);
  EXPECT_EQ(path_named("plain").take(1), nullptr);
}

TEST_F(Contexts, NoneIsCreatedOrLeftCurrentByUs) {
  start_without_context();
  std::size_t total = 0;
  ASSERT_CU(cuDeviceTotalMem(&total, 0));
  EXPECT_EQ(total, kLimit);
  EXPECT_LE(on_card(), tolerance());
  CUcontext current = nullptr;
  ASSERT_CU(cuDevicePrimaryCtxRetain(&context_, 0));
  ASSERT_CU(cuCtxGetCurrent(&current));
  EXPECT_EQ(current, nullptr);
}

TEST_F(Contexts, PinnedMemoryCountsOnlyOnAnIntegratedGpu) {
  NEEDS_SIMULATOR();
  setenv("GPUSIM_TRAITS", "integrated", 1);
  start();
  void* first = nullptr;
  void* second = nullptr;
  ASSERT_CU(cuMemAllocHost(&first, kGiB));
  EXPECT_REFUSED(cuMemHostAlloc(&second, kGiB, 0));
  ASSERT_CU(cuMemFreeHost(first));
  EXPECT_CU(cuMemHostAlloc(&second, kGiB, 0));
}

TEST_F(Contexts, PinnedMemoryIsFreeOnADiscreteGpu) {
  start();
  void* pointer = nullptr;
  EXPECT_CU(cuMemAllocHost(&pointer, kLimit));
}

}  // namespace
