// One row of the hook table, and the ways to find a row and wrap a real function with it.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string_view>

namespace gpuguard {

enum class Api : std::uint8_t { driver, nvml, cudnn, cublas, cublas_lt, cusolver, cusparse };
inline constexpr std::size_t kApiCount = 7;

constexpr Api api_of(std::string_view symbol) {
  if (symbol.starts_with("nvml")) return Api::nvml;
  if (symbol.starts_with("cudnn")) return Api::cudnn;
  if (symbol.starts_with("cusolver")) return Api::cusolver;
  if (symbol.starts_with("cusparse")) return Api::cusparse;
  if (symbol.starts_with("cublasLt")) return Api::cublas_lt;
  return symbol.starts_with("cublas") ? Api::cublas : Api::driver;
}

// The libraries that call the driver themselves.
constexpr bool is_above_driver(Api api) { return api != Api::driver && api != Api::nvml; }

enum class Flavour : std::uint8_t { no_stream, legacy, per_thread };

enum class Role : std::uint8_t {
  startup,   // A failure is logged.
  memory,    // A failure is the program's business, unless it causes a start-up call to fail.
  code,      // Likewise, except where the code does not suit the card or the driver.
  release,   // A failure is never a cause: cuDNN gives up by destroying even the streams that it never got.
  query,     // Only observed. Its result need not be a status.
  resolver,  // Runs with no policy too, and does not start the session.
};

struct Hook {
  const char* symbol;
  const char* base;  // The name for cuGetProcAddress
  int version;       // The lowest cudaVersion that selects this ABI
  Flavour flavour;
  Role role;
  Api api;
  const char* parameters;

  [[nodiscard]] constexpr bool is_failure(int code) const { return role != Role::query && code != 0; }
};

// The hooks that this thread is inside. Initial-exec, so reading it never allocates.
using ActiveHooks = std::array<const Hook*, kApiCount>;
[[gnu::tls_model("initial-exec")]] inline constinit thread_local ActiveHooks active_hooks{};

inline const Hook*& active_hook(Api api) { return active_hooks[static_cast<std::size_t>(api)]; }

// Keeps our own calls out of our hooks, should the library forward them to another copy of itself.
class OwnCalls {
 public:
  explicit OwnCalls(Api api) : active_(active_hook(api)), outer_(active_) {
    if (outer_ == nullptr) active_ = &kOwnCall;
  }
  OwnCalls(const OwnCalls&) = delete;
  OwnCalls& operator=(const OwnCalls&) = delete;
  ~OwnCalls() { active_ = outer_; }

 private:
  static constexpr Hook kOwnCall{"", "", 0, Flavour::no_stream, Role::memory, Api::driver, ""};

  const Hook*& active_;
  const Hook* outer_;
};

std::span<const Hook> all_hooks();

const Hook* hook_for_symbol(std::string_view symbol);

// In rising order of version.
std::span<const Hook* const> hooks_for_base(std::string_view base);

// A function of the same type as `real` that runs the hook around it.
void* wrap(const Hook& hook, void* real);

// The real function, if `function` is a wrapper for `symbol`. Otherwise `function` itself.
void* unwrap(const char* symbol, void* function);

}  // namespace gpuguard
