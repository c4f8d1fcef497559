// What the simulator and gpuguard assume of a card, with no policy in force. On a GPU, a failure here is a
// fault in those assumptions. Lines that start with "fact:" go into the hardware report.
#include <chrono>

#include "tests/driver/paths.h"

namespace {

class Facts : public Card {
 protected:
  void SetUp() override {
    Card::SetUp();
    unsetenv("GPUGUARD_LIMIT");
    start();
  }

  Size cost_of(auto action) {
    const Size before = on_card();
    action();
    return (on_card() - before) / kMiB;
  }

  static std::ostream& fact() { return std::cout << "fact: "; }
};

TEST_F(Facts, SmallAllocationsShareTwoMibBlocks) {
  const auto take = [](int count, Size size) {
    return [=] {
      for (int i = 0; i < count; ++i) path_named("plain").take(size);
    };
  };
  fact() << "a context costs " << on_card() / kMiB << " MiB\n";
  EXPECT_EQ(cost_of(take(4096, 512)), 2U);
  EXPECT_EQ(cost_of(take(64, kMiB)), 64U);
  EXPECT_EQ(cost_of(take(64, kMiB + 1)), 128U);
}

TEST_F(Facts, ArraysArePaddedToTilesAndSmallOnesShareBlocks) {
  const auto cost = [&](int count, CUDA_ARRAY3D_DESCRIPTOR shape) {
    std::vector<CUarray> arrays(count);
    const Size taken = cost_of([&] {
      for (CUarray& array : arrays) EXPECT_CU(cuArray3DCreate(&array, &shape));
    });
    for (CUarray array : arrays) EXPECT_CU(cuArrayDestroy(array));
    return taken;
  };
  EXPECT_EQ(cost(2000, {16, 16, 0, CU_AD_FORMAT_FLOAT, 1, 0}), 2U);
  EXPECT_EQ(cost(1000, {1000, 0, 0, CU_AD_FORMAT_FLOAT, 1, 0}), 32U);
  EXPECT_EQ(cost(40, {1001, 70, 0, CU_AD_FORMAT_FLOAT, 4, 0}), 80U);
  EXPECT_EQ(cost(4, {1001, 13095, 0, CU_AD_FORMAT_FLOAT, 4, 0}), 808U);
  EXPECT_EQ(cost(4, {250, 250, 839, CU_AD_FORMAT_HALF, 2, 0}), 848U);
  EXPECT_EQ(cost(100, {65, 129, 17, CU_AD_FORMAT_UNSIGNED_INT8, 1, 0}), 68U);
}

TEST_F(Facts, EachLayerOfAMipmapStartsOnAWholeTile) {
  const CUDA_ARRAY3D_DESCRIPTOR shape{
      549, 71, 512, CU_AD_FORMAT_UNSIGNED_INT16, 1, CUDA_ARRAY3D_LAYERED | CUDA_ARRAY3D_DEFERRED_MAPPING};
  CUmipmappedArray array = nullptr;
  CUDA_ARRAY_MEMORY_REQUIREMENTS needs{};
  ASSERT_CU(cuMipmappedArrayCreate(&array, &shape, 5));
  ASSERT_CU(cuMipmappedArrayGetMemoryRequirements(&needs, array, 0));
  EXPECT_EQ(needs.size, 98 * kMiB);
}

TEST_F(Facts, PoolsGrowInStepsOf32Mib) {
  EXPECT_NEAR(cost_of([] { path_named("own_pool").take(1); }), 32, 2);
}

TEST_F(Facts, AnAsyncFreeOfPlainMemoryIsDoneByTheNextSynchronise) {
  const Size before = on_card();
  path_named("plain_freed_async").take(256 * kMiB)();
  fact() << "cuMemFreeAsync releases a cuMemAlloc block "
         << (on_card() > before + 128 * kMiB ? "later" : "at once") << "\n";
  ASSERT_CU(cuStreamSynchronize(nullptr));
  EXPECT_LE(on_card(), before + tolerance());
}

TEST_F(Facts, ThePlainBlockOfAnAsyncFreeHasAnAddressRangeForAsLongAsItTakesMemory) {
  const Size before = on_card();
  CUdeviceptr block = 0;
  ASSERT_CU(cuMemAlloc(&block, 256 * kMiB));
  ASSERT_CU(cuMemFreeAsync(block, nullptr));
  while (cuStreamQuery(nullptr) == CUDA_ERROR_NOT_READY) continue;
  EXPECT_EQ(cuMemGetAddressRange(nullptr, nullptr, block) == CUDA_SUCCESS, on_card() > before + 128 * kMiB);
  ASSERT_CU(cuStreamSynchronize(nullptr));
  EXPECT_THAT(cuMemGetAddressRange(nullptr, nullptr, block),
              testing::AnyOf(CUDA_ERROR_NOT_FOUND, CUDA_ERROR_INVALID_VALUE));
}

TEST_F(Facts, AnEventOnTheLegacyStreamLetsAPoolShrinkAfterAPerThreadFree) {
  const Size before = on_card();
  CUevent event = nullptr;
  path_named("async_per_thread").take(256 * kMiB)();
  ASSERT_CU(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
  ASSERT_CU(cuEventRecord(event, nullptr));
  ASSERT_CU(cuEventSynchronize(event));
  EXPECT_LE(on_card(), before + tolerance());
}

TEST_F(Facts, AGraphsAddressIsGivenOutAgainOnlyOnceItIsFreedAndTheGraphIsDestroyed) {
  const auto next_address = [] {
    CUdeviceptr address = 0;
    EXPECT_CU(cuGraphDestroy(graph_that_allocates(32 * kMiB, address)));
    return address;
  };
  const CUdeviceptr first = next_address();
  const Free free = path_named("graph").take(32 * kMiB);
  EXPECT_NE(next_address(), first);
  free();
  fact() << "a graph's address " << (next_address() == first ? "comes" : "does not come") << " back\n";
}

TEST_F(Facts, OurQueriesAreSafeInARelaxedThreadDuringACapture) {
  CUmemoryPool pool = pool_on(CU_MEM_LOCATION_TYPE_DEVICE, 0);
  std::size_t size = 0;
  const std::map<std::string, std::function<CUresult()>> queries{
      {"cuMemGetInfo", [&] { return cuMemGetInfo(&size, &size); }},
      {"cuCtxGetLimit", [&] { return cuCtxGetLimit(&size, CU_LIMIT_STACK_SIZE); }},
      {"cuMemPoolGetAttribute",
       [&] { return cuMemPoolGetAttribute(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, &size); }},
      {"cuDeviceGetGraphMemAttribute",
       [&] { return cuDeviceGetGraphMemAttribute(0, CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT, &size); }}};
  CUstream stream = nullptr;
  ASSERT_CU(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
  for (const auto& [name, query] : queries) {
    for (auto mode : {CU_STREAM_CAPTURE_MODE_GLOBAL, CU_STREAM_CAPTURE_MODE_RELAXED}) {
      CUgraph graph = nullptr;
      ASSERT_CU(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
      ASSERT_CU(cuThreadExchangeStreamCaptureMode(&mode));
      query();
      ASSERT_CU(cuThreadExchangeStreamCaptureMode(&mode));
      const bool is_broken = cuStreamEndCapture(stream, &graph) != CUDA_SUCCESS;
      EXPECT_FALSE(is_broken && mode == CU_STREAM_CAPTURE_MODE_RELAXED) << name;
      if (is_broken) fact() << name << " breaks a capture in global mode\n";
    }
  }
}

TEST_F(Facts, MemoryTakenInAGreenContextOutlivesIt) {
  CUdevResource resource{};
  CUdevResourceDesc description = nullptr;
  CUgreenCtx green = nullptr;
  CUcontext as_context = nullptr;
  cuDeviceGetDevResource(0, &resource, CU_DEV_RESOURCE_TYPE_SM);
  cuDevResourceGenerateDesc(&description, &resource, 1);
  ASSERT_CU(cuGreenCtxCreate(&green, description, 0, CU_GREEN_CTX_DEFAULT_STREAM));
  ASSERT_CU(cuCtxFromGreenCtx(&as_context, green));
  ASSERT_CU(cuCtxSetCurrent(as_context));
  const Size before = on_card();
  path_named("plain").take(256 * kMiB);
  ASSERT_CU(cuCtxSetCurrent(context_));
  ASSERT_CU(cuGreenCtxDestroy(green));
  EXPECT_GT(on_card(), before + 128 * kMiB);
}

TEST_F(Facts, ManagedMemoryIsCommittedAtFirstTouch) {
  CUdeviceptr block = 0;
  EXPECT_LE(cost_of([&] { EXPECT_CU(cuMemAllocManaged(&block, kGiB, CU_MEM_ATTACH_GLOBAL)); }), 32U);
  for (const char* touch : {"first", "second"}) {
    const auto start = std::chrono::steady_clock::now();
    ASSERT_CU(cuMemsetD8(block, 1, kGiB));
    ASSERT_CU(cuCtxSynchronize());
    const std::chrono::duration<double, std::milli> time = std::chrono::steady_clock::now() - start;
    fact() << "the " << touch << " touch of 1 GiB of managed memory takes " << time.count() << " ms\n";
  }
  EXPECT_GE(on_card(), kGiB);
}

TEST_F(Facts, TheRestOfABatchOfPagesGoesToWhoeverNeedsIt) {
  const auto fill_card = [] {
    std::vector<Free> held;
    Size sum = 0;
    for (const Size size : {kGiB, 2 * kMiB}) {
      for (Free free; (free = path_named("plain").take(size)); sum += size) held.push_back(free);
    }
    for (const Free& free : held) free();
    return sum;
  };
  const Size room = fill_card();
  const Size free_before = shown_free();
  path_named("managed").take(2 * kMiB);
  EXPECT_NEAR(free_before - shown_free(), 128 * kMiB, tolerance());
  EXPECT_NEAR(fill_card(), room, 8 * kMiB);
}

TEST_F(Facts, TheResolverGivesTheExportedFunctions) {
  const auto resolver =
      reinterpret_cast<PFN_cuGetProcAddress_v12000>(unguarded("libcuda.so.1", "cuGetProcAddress_v2"));
  void* found = nullptr;
  ASSERT_CU(resolver("cuMemAlloc", &found, 12000, 0, nullptr));
  EXPECT_EQ(found, unguarded("libcuda.so.1", "cuMemAlloc_v2"));
}

}  // namespace
