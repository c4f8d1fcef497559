#include "tests/driver/card.h"

#include <dlfcn.h>
#include <nvml.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <filesystem>
#include <fstream>

#include "policy/glibc.h"

#define UNGUARDED(library, symbol) reinterpret_cast<decltype(&(symbol))>(unguarded(library, #symbol))

namespace {

constexpr const char* kNvml = "libnvidia-ml.so.1";
constexpr const char* kDriver = "libcuda.so.1";

Size used_by_nvml() {
  CUuuid uuid{};
  EXPECT_CU(cuDeviceGetUuid(&uuid, 0));
  std::string text;
  for (const unsigned char byte : uuid.bytes)
    text += {"0123456789abcdef"[byte >> 4], "0123456789abcdef"[byte & 15]};
  for (const std::size_t at : {20, 16, 12, 8}) text.insert(at, 1, '-');
  nvmlDevice_t device = nullptr;
  nvmlMemory_t memory{};
  EXPECT_EQ(UNGUARDED(kNvml, nvmlInit_v2)(), NVML_SUCCESS);
  if (UNGUARDED(kNvml, nvmlDeviceGetHandleByUUID)(("GPU-" + text).c_str(), &device) != NVML_SUCCESS) {
    EXPECT_EQ(UNGUARDED(kNvml, nvmlDeviceGetHandleByUUID)(("MIG-" + text).c_str(), &device), NVML_SUCCESS);
  }
  EXPECT_EQ(UNGUARDED(kNvml, nvmlDeviceGetMemoryInfo)(device, &memory), NVML_SUCCESS);
  return memory.used;
}

}  // namespace

bool is_simulated() { return dlopen("libgpusim.so", RTLD_LAZY | RTLD_NOLOAD) != nullptr; }

void* unguarded(const char* library, const char* symbol) {
  const auto glibc_dlsym =
      reinterpret_cast<decltype(&dlsym)>(dlvsym(RTLD_NEXT, "dlsym", GPUGUARD_OLDEST_GLIBC));
  return glibc_dlsym(dlopen(library, RTLD_LAZY), symbol);
}

void inject_faults(const char* faults) {
  reinterpret_cast<void (*)(const char*)>(unguarded("libgpusim.so", "gpusim_fail"))(faults);
}

std::string ptx_with(Size global_size, Size local_size) {
  return ".version 6.4\n.target sm_50\n.address_size 64\n"
         ".visible .global .align 4 .b8 table[" +
         std::to_string(global_size) +
         "];\n"
         ".visible .entry touch() {\n"
         "  .local .align 4 .b8 depot[" +
         std::to_string(local_size) +
         "];\n"
         "  .reg .b32 %r<3>; .reg .b64 %rd<4>;\n"
         "  ld.volatile.global.u32 %r1, [table]; cvt.u64.u32 %rd1, %r1;\n"
         "  mov.u64 %rd2, depot; add.s64 %rd3, %rd2, %rd1;\n"
         "  st.local.u32 [%rd3], %r1; ld.local.u32 %r2, [depot+4];\n"
         "  st.volatile.global.u32 [table+4], %r2;\n"
         "  ret;\n}\n";
}

void Card::SetUp() {
  static int tests_in_this_process = 0;
  ASSERT_EQ(++tests_in_this_process, 1) << "run one test at a time, as ctest and tests/hardware/run do";
  folder_ = std::filesystem::temp_directory_path() / "gpuguard-test-XXXXXX";
  ASSERT_NE(mkdtemp(folder_.data()), nullptr);
  setenv("GPUSIM_STATE", (folder_ + "/cards").c_str(), 1);
  setenv("GPUGUARD_STATE_DIR", (folder_ + "/state").c_str(), 1);
  setenv("GPUGUARD_LOG_FILE", (folder_ + "/log").c_str(), 1);
  setenv("GPUGUARD_LIMIT", std::to_string(kLimit).c_str(), 1);
}

void Card::TearDown() {
  if (HasFailure()) std::cerr << log().substr(0, 2000);
  std::filesystem::remove_all(folder_);
}

void Card::start_without_context() {
  ASSERT_CU(cuInit(0));
  if (!is_simulated()) baseline_ = used_by_nvml();
}

void Card::start() {
  start_without_context();
  ASSERT_CU(cuDevicePrimaryCtxRetain(&context_, 0));
  ASSERT_CU(cuCtxSetCurrent(context_));
}

Size Card::on_card(int card) const {
  if (is_simulated()) return reinterpret_cast<Size (*)(int)>(unguarded("libgpusim.so", "gpusim_used"))(card);
  return std::max(used_by_nvml(), baseline_) - baseline_;
}

Size Card::shown_free() {
  std::size_t free = 0;
  std::size_t total = 0;
  EXPECT_CU(cuMemGetInfo(&free, &total));
  return free;
}

Size Card::shown_total() {
  std::size_t free = 0;
  std::size_t total = 0;
  EXPECT_CU(cuMemGetInfo(&free, &total));
  return total;
}

std::string Card::log() const {
  std::ifstream file(folder_ + "/log");
  return {std::istreambuf_iterator<char>(file), {}};
}

Neighbour::Neighbour() {
  std::array<int, 2> ends{};
  EXPECT_EQ(socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()), 0);
  pid_ = fork();
  close(ends.at(pid_ == 0 ? 0 : 1));
  socket_ = ends.at(pid_ == 0 ? 1 : 0);
  if (pid_ != 0) return;
  CUcontext context = nullptr;
  CUdeviceptr block = 0;
  for (Size size = 0; read(socket_, &size, sizeof size) > 0;) {
    UNGUARDED(kDriver, cuInit)(0);
    UNGUARDED(kDriver, cuDevicePrimaryCtxRetain)(&context, 0);
    UNGUARDED(kDriver, cuCtxSetCurrent)(context);
    const CUresult result = UNGUARDED(kDriver, cuMemAlloc_v2)(&block, size);
    if (write(socket_, &result, sizeof result) < 0) break;
  }
  _exit(0);
}

Neighbour::~Neighbour() {
  shutdown(socket_, SHUT_RDWR);
  waitpid(pid_, nullptr, 0);
}

void Neighbour::take(Size size) const {
  CUresult result = CUDA_ERROR_UNKNOWN;
  EXPECT_GT(write(socket_, &size, sizeof size), 0);
  EXPECT_GT(read(socket_, &result, sizeof result), 0);
  EXPECT_CU(result);
}
