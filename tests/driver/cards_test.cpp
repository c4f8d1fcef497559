// The right card is charged, and CUDA and NVML show one picture of it.
#include <dlfcn.h>
#include <nvml.h>

#include "tests/driver/paths.h"

#define NVML(symbol) nvml_function<decltype(&(symbol))>(#symbol)

namespace {

template <class Pointer>
Pointer nvml_function(const char* symbol) {
  void* library = dlopen("libnvidia-ml.so.1", RTLD_LAZY);
  void* linked_in = dlsym(RTLD_DEFAULT, symbol);  // as in a sanitized build, which has no dlsym hook
  return reinterpret_cast<Pointer>(linked_in != nullptr ? linked_in : dlsym(library, symbol));
}

class Cards : public Card {
 protected:
  static nvmlDevice_t nvml_device(unsigned index) {
    nvmlDevice_t device = nullptr;
    EXPECT_EQ(NVML(nvmlInit_v2)(), NVML_SUCCESS);
    EXPECT_EQ(NVML(nvmlDeviceGetHandleByIndex_v2)(index, &device), NVML_SUCCESS);
    return device;
  }

  static nvmlMemory_t nvml_memory(nvmlDevice_t device) {
    nvmlMemory_t first{};
    nvmlMemory_v2_t second{};
    second.version = nvmlMemory_v2;
    EXPECT_EQ(NVML(nvmlDeviceGetMemoryInfo)(device, &first), NVML_SUCCESS);
    EXPECT_EQ(NVML(nvmlDeviceGetMemoryInfo_v2)(device, &second), NVML_SUCCESS);
    EXPECT_EQ(first.total, second.total);
    EXPECT_EQ(first.total, first.free + first.used);
    EXPECT_EQ(second.total, second.reserved + second.free + second.used);
    return first;
  }

  static Size total_of(CUdevice device) {
    std::size_t total = 0;
    EXPECT_CU(cuDeviceTotalMem(&total, device));
    return total;
  }

  static void use_cards(const char* limit, const char* visible = "0,1,2") {
    setenv("GPUSIM_CARDS", "16G,8G,4G", 1);
    setenv("GPUGUARD_LIMIT", limit, 1);
    setenv("CUDA_VISIBLE_DEVICES", visible, 1);
  }
};

TEST_F(Cards, CudaAndNvmlAgree) {
  setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID", 1);
  EXPECT_EQ(nvml_memory(nvml_device(0)).total, kLimit);
  start();
  const Free held = path_named("plain").take(512 * kMiB);
  EXPECT_EQ(shown_total(), kLimit);
  EXPECT_EQ(total_of(0), kLimit);
  EXPECT_EQ(nvml_memory(nvml_device(0)).free, shown_free());
}

TEST_F(Cards, AFractionIsTheSameBeforeAndAfterCudaStarts) {
  setenv("GPUGUARD_LIMIT", "25%", 1);
  const Size before = nvml_memory(nvml_device(0)).total;
  start();
  EXPECT_EQ(shown_total(), before);
}

TEST_F(Cards, OrdinalsAreTheProcesssOwnBeforeAndAfterCudaStarts) {
  NEEDS_SIMULATOR();
  use_cards("0=1G,GPU-a0b1=25%", "2,0");
  for (const bool has_started : {false, true}) {
    if (has_started) start();
    EXPECT_EQ(nvml_memory(nvml_device(2)).total, kGiB);
    EXPECT_EQ(nvml_memory(nvml_device(0)).total, 4 * kGiB);
    EXPECT_GT(nvml_memory(nvml_device(1)).total, 8 * kGiB);
    EXPECT_EQ(on_card(2) != 0, has_started);
  }
  EXPECT_EQ(total_of(0), kGiB);
  EXPECT_EQ(total_of(1), 4 * kGiB);
  EXPECT_EQ(shown_free(), kGiB - on_card(2));
}

TEST_F(Cards, AFractionIsOfEachCardAndASizeNeverExceedsIt) {
  NEEDS_SIMULATOR();
  use_cards("50%,2=1T");
  start();
  EXPECT_THAT((std::array{total_of(0), total_of(1), total_of(2)}),
              testing::ElementsAre(8 * kGiB, 4 * kGiB, 4 * kGiB));
}

TEST_F(Cards, TheStreamPoolOrLocationNamesTheCard) {
  NEEDS_SIMULATOR();
  use_cards("1=1G");
  start();
  CUcontext second = nullptr;
  CUstream on_second = nullptr;
  CUmemoryPool default_of_second = nullptr;
  ASSERT_CU(cuDevicePrimaryCtxRetain(&second, 1));
  ASSERT_CU(cuCtxPushCurrent(second));
  ASSERT_CU(cuStreamCreate(&on_second, 0));
  ASSERT_CU(cuCtxPopCurrent(&second));
  ASSERT_CU(cuDeviceGetDefaultMemPool(&default_of_second, 1));

  CUdeviceptr block = 0;
  CUmemGenericAllocationHandle handle = 0;
  const auto there = physical_on(CU_MEM_LOCATION_TYPE_DEVICE, 1);
  EXPECT_REFUSED(cuMemAllocFromPoolAsync(&block, kGiB, default_of_second, nullptr));
  EXPECT_REFUSED(cuMemAllocAsync(&block, kGiB, on_second));
  EXPECT_REFUSED(cuMemAllocFromPoolAsync(&block, kGiB, pool_on(CU_MEM_LOCATION_TYPE_DEVICE, 1), nullptr));
  EXPECT_REFUSED(cuMemCreate(&handle, kGiB, &there, 0));
  EXPECT_CU(cuMemAllocFromPoolAsync(&block, 4 * kGiB, pool_on(CU_MEM_LOCATION_TYPE_DEVICE, 0), on_second));
  EXPECT_CU(cuMemAlloc(&block, 8 * kGiB));
}

TEST_F(Cards, AMigInstanceGoesByItsOwnUuid) {
  NEEDS_SIMULATOR();
  setenv("GPUSIM_TRAITS", "mig", 1);
  use_cards("MIG-b1c2=25%", "MIG-b1c2");
  start();
  nvmlDevice_t instance = nullptr;
  nvmlMemory_t memory{};
  ASSERT_EQ(NVML(nvmlDeviceGetMigDeviceHandleByIndex)(nvml_device(1), 0, &instance), NVML_SUCCESS);
  EXPECT_EQ(shown_total(), 2 * kGiB);
  EXPECT_EQ(nvml_memory(instance).free, shown_free());
  EXPECT_EQ(NVML(nvmlDeviceGetMemoryInfo)(nvml_device(1), &memory), NVML_ERROR_NO_PERMISSION);
}

TEST_F(Cards, NvmlGainsNoNewFailure) {
  NEEDS_SIMULATOR();
  inject_faults("nvmlDeviceGetUUID=3,nvmlDeviceGetIndex=3");
  EXPECT_EQ(nvml_memory(nvml_device(0)).total, kLimit);
}

TEST_F(Cards, FreeIsNeverMoreThanTheCardHas) {
  NEEDS_SIMULATOR();
  const Neighbour neighbour;
  neighbour.take(15 * kGiB);
  start();
  EXPECT_EQ(shown_free(), 16 * kGiB - on_card());
  EXPECT_EQ(nvml_memory(nvml_device(0)).free, shown_free());
}

TEST_F(Cards, TheOldestQueriesAreClampedTo32Bits) {
  NEEDS_SIMULATOR();
  use_cards("0=1G,1=6G");
  start();
  unsigned total = 0;
  const auto total_32 = resolved<CUresult (*)(unsigned*, CUdevice)>("cuDeviceTotalMem", 2000);
  ASSERT_CU(total_32(&total, 0));
  EXPECT_EQ(total, kGiB);
  ASSERT_CU(total_32(&total, 1));
  EXPECT_EQ(total, UINT32_MAX);
}

}  // namespace
