// Headroom and paged growth, for a program that has no switch.
#include <dlfcn.h>

#include "tests/driver/paths.h"

namespace {

using testing::HasSubstr;

class Growth : public Card {
 protected:
  void SetUp() override {
    Card::SetUp();
    unsetenv("GPUGUARD_LIMIT");
    setenv("GPUSIM_CARDS", "8G", 1);
    setenv("GPUSIM_CUDNN", "420M", 1);
  }

  // As TensorFlow 1.x sizes its arena.
  static CUdeviceptr take_arena() {
    const Size free = shown_free();
    const Size reserve = free < 2 * kGiB ? 225 * kMiB : std::max(300 * kMiB, free / 20);
    CUdeviceptr arena = 0;
    EXPECT_CU(cuMemAlloc(&arena, reserve < free ? free - reserve : free));
    return arena;
  }

  static void* cudnn() {
    void* library = dlopen("libcudnn.so.9", RTLD_NOW);
    return library != nullptr ? library : dlopen("libcudnn.so.8", RTLD_NOW);
  }

  static int create_cudnn_handle() {
    void* handle = nullptr;
    return reinterpret_cast<int (*)(void**)>(dlsym(cudnn(), "cudnnCreate"))(&handle);
  }

  static bool is_managed(CUdeviceptr address) {
    unsigned answer = 0;
    EXPECT_CU(cuPointerGetAttribute(&answer, CU_POINTER_ATTRIBUTE_IS_MANAGED, address));
    return answer != 0;
  }
};

struct Site {
  const char* name;
  const char* limit;
  const char* traits;
};

class OldTensorFlow : public Growth, public testing::WithParamInterface<Site> {
 protected:
  void start_with_growth(const char* growth) {
    setenv("GPUGUARD_GROWTH", growth, 1);
    setenv("GPUGUARD_LIMIT", GetParam().limit, 1);
    setenv("GPUSIM_TRAITS", GetParam().traits, 1);
    start();
  }
};

TEST_P(OldTensorFlow, LeavesCudnnNoRoomWithoutGrowth) {
  NEEDS_SIMULATOR();
  start_with_growth("off");
  take_arena();
  EXPECT_NE(create_cudnn_handle(), 0);
}

TEST_P(OldTensorFlow, StartsCudnnWithGrowthInTwoSessions) {
  if (*GetParam().traits != '\0') {
    NEEDS_SIMULATOR();
  }
  if (cudnn() == nullptr) GTEST_SKIP() << "no cuDNN on the library path";
  start_with_growth("on");
  const CUdeviceptr first = take_arena();
  EXPECT_EQ(create_cudnn_handle(), 0);
  ASSERT_CU(cuMemFree(first));
  take_arena();
  EXPECT_EQ(create_cudnn_handle(), 0);
  EXPECT_EQ(log(), "");
}

INSTANTIATE_TEST_SUITE_P(On, OldTensorFlow,
                         testing::Values(Site{"a_plain_card", "", ""}, Site{"a_limit", "4G", ""},
                                         Site{"a_k80", "", "no-paging"},
                                         Site{"a_jetson", "", "integrated,no-nvml"}),
                         [](const auto& test) { return test.param.name; });

TEST_F(Growth, HeadroomIsHiddenFromBothFiguresAndRefusesNothing) {
  setenv("GPUGUARD_LIMIT", "2G", 1);
  setenv("GPUGUARD_HEADROOM", "512M", 1);
  start();
  EXPECT_EQ(shown_total(), 1536 * kMiB);
  EXPECT_NEAR(shown_free(), 1536 * kMiB - on_card(), tolerance());
  EXPECT_NE(path_named("plain").take(shown_free() + 512 * kMiB - 2 * tolerance()), nullptr);
  EXPECT_EQ(shown_free(), 0U);
}

TEST_F(Growth, APagedArenaTakesMemoryAsItIsTouchedButCountsInFull) {
  setenv("GPUGUARD_GROWTH", "paged", 1);
  setenv("GPUGUARD_LIMIT", "4G", 1);
  setenv("GPUGUARD_LOG_LEVEL", "info", 1);
  start();
  const Size before = on_card();
  const CUdeviceptr arena = take_arena();
  EXPECT_NEAR(on_card(), before, tolerance());
  ASSERT_CU(cuMemsetD8(arena, 1, 512 * kMiB));
  ASSERT_CU(cuCtxSynchronize());
  EXPECT_NEAR(on_card(), before + 512 * kMiB, 2 * tolerance());
  EXPECT_EQ(path_named("plain").take(kGiB), nullptr);
  EXPECT_THAT(log(), HasSubstr("is paged"));

  CUipcMemHandle handle{};
  EXPECT_NE(cuIpcGetMemHandle(&handle, arena), CUDA_SUCCESS);
  EXPECT_THAT(log(), HasSubstr("cuIpcGetMemHandle failed because GPUGUARD_GROWTH=paged"));
  ASSERT_CU(cuMemFree(arena));
  EXPECT_NE(path_named("plain").take(kGiB), nullptr);
}

TEST_F(Growth, OnlyArenasArePagedAndNeverBeyondWhatIsFree) {
  NEEDS_SIMULATOR();
  setenv("GPUGUARD_GROWTH", "paged", 1);
  start();
  CUdeviceptr block = 0;
  ASSERT_CU(cuMemAlloc(&block, kGiB));
  EXPECT_FALSE(is_managed(block));
  EXPECT_REFUSED(cuMemAlloc(&block, 7 * kGiB));
  EXPECT_TRUE(is_managed(take_arena()));
  EXPECT_LT(shown_free(), 400 * kMiB);
  ASSERT_CU(cuMemAlloc(&block, 4 * kGiB));
  EXPECT_FALSE(is_managed(block));
}

TEST_F(Growth, ACardThatCannotPageBehavesAsOnAndSaysSoOnce) {
  NEEDS_SIMULATOR();
  setenv("GPUGUARD_GROWTH", "paged", 1);
  setenv("GPUSIM_TRAITS", "no-paging", 1);
  start();
  ASSERT_CU(cuMemFree(take_arena()));
  EXPECT_FALSE(is_managed(take_arena()));
  EXPECT_EQ(create_cudnn_handle(), 0);
  EXPECT_THAT(log(), testing::MatchesRegex("[^\n]*behaves as on\n"));
}

}  // namespace
