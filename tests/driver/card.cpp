#include "tests/driver/card.h"

#include <dlfcn.h>
#include <nvml.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <filesystem>
#include <fstream>

#include "policy/base/glibc.h"

#define UNGUARDED(library, symbol) reinterpret_cast<decltype(&(symbol))>(unguarded(library, #symbol))
#define JUDGE(symbol) reinterpret_cast<decltype(&(symbol))>(unguarded_in(judge(), #symbol))

namespace {

constexpr const char* kDriver = "libcuda.so.1";

void* unguarded_in(void* library, const char* symbol) { return gpuguard::glibc_dlsym()(library, symbol); }

// In a namespace of its own, so that a test can hide NVML from gpuguard and still be judged by it.
void* judge() {
  static void* const nvml = dlmopen(LM_ID_NEWLM, "libnvidia-ml.so.1", RTLD_LAZY);
  return nvml;
}

// The simulator's NVML, which does not start under this trait, takes the real one's name.
void hide_real_nvml() {
  const auto build = std::filesystem::read_symlink("/proc/self/exe").parent_path().parent_path();
  ASSERT_NE(dlopen((build / "lib/gpuguard/simulator/libnvidia-ml.so.1").c_str(), RTLD_NOW), nullptr)
      << dlerror();
}

Size used_by_nvml() {
  CUuuid uuid{};
  EXPECT_CU(cuDeviceGetUuid(&uuid, 0));
  std::string text;
  for (const unsigned char byte : uuid.bytes)
    text += {"0123456789abcdef"[byte >> 4], "0123456789abcdef"[byte & 15]};
  for (const std::size_t at : {20, 16, 12, 8}) text.insert(at, 1, '-');
  nvmlDevice_t device = nullptr;
  nvmlMemory_t memory{};
  EXPECT_EQ(JUDGE(nvmlInit_v2)(), NVML_SUCCESS);
  if (JUDGE(nvmlDeviceGetHandleByUUID)(("GPU-" + text).c_str(), &device) != NVML_SUCCESS) {
    EXPECT_EQ(JUDGE(nvmlDeviceGetHandleByUUID)(("MIG-" + text).c_str(), &device), NVML_SUCCESS);
  }
  EXPECT_EQ(JUDGE(nvmlDeviceGetMemoryInfo)(device, &memory), NVML_SUCCESS);
  return memory.used;
}

}  // namespace

bool is_simulated() { return unguarded(kDriver, "gpusim_used") != nullptr; }

void* unguarded(const char* library, const char* symbol) {
  return unguarded_in(dlopen(library, RTLD_LAZY), symbol);
}

void inject_faults(const char* faults) {
  reinterpret_cast<void (*)(const char*)>(unguarded("libgpusim.so", "gpusim_fail"))(faults);
}

std::string ptx_that_calls_malloc() {
  return ".version 6.4\n.target sm_50\n.address_size 64\n"
         ".extern .func (.param .b64 block) malloc(.param .b64 size);\n"
         ".visible .global .u64 kept;\n"
         ".visible .entry touch() {\n"
         "  .reg .b64 %rd<2>; .param .b64 size; .param .b64 block;\n"
         "  st.param.b64 [size], 64; call.uni (block), malloc, (size);\n"
         "  ld.param.b64 %rd1, [block]; st.global.u64 [kept], %rd1;\n"
         "  ret;\n}\n";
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
  const char* traits = std::getenv("GPUSIM_TRAITS");
  if (!is_simulated() && traits != nullptr && std::string_view(traits).starts_with("no-nvml"))
    hide_real_nvml();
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
