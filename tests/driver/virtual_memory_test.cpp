#include "tests/driver/paths.h"

namespace {

class VirtualMemory : public Card {
 protected:
  static constexpr Size kPiece = 256 * kMiB;

  void SetUp() override {
    Card::SetUp();
    setenv("GPUSIM_TRAITS", "no-nvml", 1);
    start();
    ASSERT_CU(cuMemAddressReserve(&range_, 64 * kGiB, 0, 0, 0));
    free_at_start_ = shown_free();
  }

  static CUmemGenericAllocationHandle create(
      CUmemAllocationProp properties = physical_on(CU_MEM_LOCATION_TYPE_DEVICE, 0)) {
    CUmemGenericAllocationHandle handle = 0;
    EXPECT_CU(cuMemCreate(&handle, kPiece, &properties, 0));
    return handle;
  }

  [[nodiscard]] Size pieces_charged() const { return (free_at_start_ - shown_free() + kPiece / 2) / kPiece; }

  CUdeviceptr range_ = 0;
  Size free_at_start_ = 0;
};

TEST_F(VirtualMemory, OneUnmapEndsManyMappingsAsInGgml) {
  for (Size piece = 0; piece < 4; ++piece) {
    const auto handle = create();
    ASSERT_CU(cuMemMap(range_ + piece * kPiece, kPiece, 0, handle, 0));
    ASSERT_CU(cuMemRelease(handle));
  }
  EXPECT_EQ(pieces_charged(), 4U);
  ASSERT_CU(cuMemUnmap(range_, 4 * kPiece));
  EXPECT_EQ(pieces_charged(), 0U);
}

TEST_F(VirtualMemory, OneUnmapReachesAcrossAGap) {
  for (const Size piece : {0, 2, 4}) {
    const auto handle = create();
    ASSERT_CU(cuMemMap(range_ + piece * kPiece, kPiece, 0, handle, 0));
    ASSERT_CU(cuMemRelease(handle));
  }
  ASSERT_CU(cuMemUnmap(range_, 4 * kPiece));
  EXPECT_EQ(pieces_charged(), 1U);
  EXPECT_NEAR(shown_free(), kLimit - on_card(), tolerance());
}

TEST_F(VirtualMemory, AReleasedHandleCanBeRetainedFromInsideItsMapping) {
  auto handle = create();
  ASSERT_CU(cuMemMap(range_, kPiece, 0, handle, 0));
  ASSERT_CU(cuMemRelease(handle));
  ASSERT_CU(
      cuMemRetainAllocationHandle(&handle, reinterpret_cast<void*>(range_ + 64)));  // NOLINT(*int-to-ptr)
  ASSERT_CU(cuMemUnmap(range_, kPiece));
  EXPECT_EQ(pieces_charged(), 1U);
  ASSERT_CU(cuMemRelease(handle));
  EXPECT_EQ(pieces_charged(), 0U);
}

TEST_F(VirtualMemory, SleepAndWakeAtOneAddressAsInVllm) {
  for (int night = 0; night < 20; ++night) {
    const auto handle = create();
    ASSERT_CU(cuMemMap(range_, kPiece, 0, handle, 0));
    EXPECT_EQ(pieces_charged(), 1U);
    ASSERT_CU(cuMemUnmap(range_, kPiece));
    ASSERT_CU(cuMemRelease(handle));
    EXPECT_EQ(pieces_charged(), 0U);
  }
}

TEST_F(VirtualMemory, TwoMappingsOfOneHandleAreChargedOnceUntilBothGo) {
  const auto handle = create();
  ASSERT_CU(cuMemMap(range_, kPiece, 0, handle, 0));
  ASSERT_CU(cuMemMap(range_ + kPiece, kPiece, 0, handle, 0));
  ASSERT_CU(cuMemRelease(handle));
  ASSERT_CU(cuMemUnmap(range_, kPiece));
  EXPECT_EQ(pieces_charged(), 1U);
  ASSERT_CU(cuMemUnmap(range_ + kPiece, kPiece));
  EXPECT_EQ(pieces_charged(), 0U);
}

TEST_F(VirtualMemory, HostMemoryAndImportsCostNothing) {
  CUmemGenericAllocationHandle handle = create(physical_on(CU_MEM_LOCATION_TYPE_HOST_NUMA, 0));
  if (is_simulated())
    ASSERT_CU(cuMemImportFromShareableHandle(&handle, nullptr, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR));
  ASSERT_CU(cuMemMap(range_, kPiece, 0, handle, 0));
  EXPECT_EQ(pieces_charged(), 0U);
  ASSERT_CU(cuMemUnmap(range_, kPiece));
  ASSERT_CU(cuMemRelease(handle));
  EXPECT_EQ(pieces_charged(), 0U);
}

TEST_F(VirtualMemory, ALocalityDomainIsDeviceMemory) {
  NEEDS_SIMULATOR();
  create(physical_on(static_cast<CUmemLocationType>(6), 0x0100));
  EXPECT_EQ(pieces_charged(), 1U);
}

TEST_F(VirtualMemory, ADeferredArrayIsFreeButKeepsItsBackingAlive) {
  const CUDA_ARRAY3D_DESCRIPTOR shape{4096, 4096, 0, CU_AD_FORMAT_FLOAT, 4, CUDA_ARRAY3D_DEFERRED_MAPPING};
  CUarrayMapInfo binding{};
  ASSERT_CU(cuArray3DCreate(&binding.resource.array, &shape));
  EXPECT_EQ(pieces_charged(), 0U);
  auto tiles = physical_on(CU_MEM_LOCATION_TYPE_DEVICE, 0);
  tiles.allocFlags.usage = CU_MEM_CREATE_USAGE_TILE_POOL;
  binding.resourceType = CU_RESOURCE_TYPE_ARRAY;
  binding.memOperationType = CU_MEM_OPERATION_TYPE_MAP;
  binding.memHandle.memHandle = create(tiles);
  binding.deviceBitMask = 1;
  ASSERT_CU(cuMemMapArrayAsync(&binding, 1, nullptr));
  ASSERT_CU(cuMemRelease(binding.memHandle.memHandle));
  EXPECT_EQ(pieces_charged(), 1U);
  ASSERT_CU(cuArrayDestroy(binding.resource.array));
  EXPECT_EQ(pieces_charged(), 0U);
}

TEST_F(VirtualMemory, AFailedReleaseOrUnmapKeepsTheCharge) {
  NEEDS_SIMULATOR();
  const auto handle = create();
  inject_faults("cuMemRelease=999@1,cuMemUnmap=999@1");
  EXPECT_EQ(cuMemRelease(handle), 999);
  ASSERT_CU(cuMemMap(range_, kPiece, 0, handle, 0));
  ASSERT_CU(cuMemRelease(handle));
  EXPECT_EQ(cuMemUnmap(range_, kPiece), 999);
  EXPECT_EQ(pieces_charged(), 1U);
  ASSERT_CU(cuMemUnmap(range_, kPiece));
  EXPECT_EQ(pieces_charged(), 0U);
}

}  // namespace
