#include "shim/log/stack.h"

#include <cxxabi.h>
#include <dlfcn.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <sys/syscall.h>
#include <unistd.h>

#define UNW_LOCAL_ONLY
#include <libunwind.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "shim/lazy.h"
#include "shim/loader/libraries.h"

#define QUOTE_EXPANDED(name) QUOTE(name)
#define QUOTE(name) #name

namespace gpuguard {
namespace {

constexpr int kMostFrames = 96;
constexpr std::size_t kMostSteps = 6;

Library load_libunwind() {
  const std::string own = path_holding(reinterpret_cast<const void*>(&load_libunwind));
  const std::string beside = own.substr(0, own.rfind('/') + 1) + "gpuguard/libunwind.so.8";
  return Library::load(access(beside.c_str(), R_OK) == 0 ? beside : "libunwind.so.8");
}

// The kernel reads the mask before it looks at the operation, so a bad operation probes an address.
bool is_readable(unw_word_t address) {
  return address != 0 && syscall(SYS_rt_sigprocmask, ~0, address, nullptr, sizeof(std::uint64_t)) != 0 &&
         errno != EFAULT;
}

// libunwind's own reader checks addresses by writing them to a pipe that it keeps open. A program that closes
// every descriptor reuses those numbers, and the bytes would land in its files.
int read_word(unw_addr_space_t /*space*/, unw_word_t address, unw_word_t* value, int is_write,
              void* /*cursor*/) {
  if (!is_readable(address)) return -UNW_EINVAL;
  auto* word = reinterpret_cast<unw_word_t*>(address);  // NOLINT(*int-to-ptr)
  std::memcpy(is_write != 0 ? word : value, is_write != 0 ? value : word, sizeof *word);
  return 0;
}

// Loaded and not linked: in the global scope it would take over the program's _Unwind_ functions.
struct Unwinder {
  Unwinder() {
    if (library) accessors(*space)->access_mem = read_word;
  }

  Library library = load_libunwind();
  decltype(unw_backtrace)* backtrace = library.function<decltype(unw_backtrace)>("unw_backtrace");
  decltype(unw_get_accessors)* accessors =
      library.function<decltype(unw_get_accessors)>(QUOTE_EXPANDED(unw_get_accessors));
  decltype(unw_get_proc_info_by_ip)* function_at =
      library.function<decltype(unw_get_proc_info_by_ip)>(QUOTE_EXPANDED(unw_get_proc_info_by_ip));
  unw_addr_space_t* space =
      static_cast<unw_addr_space_t*>(library.find(QUOTE_EXPANDED(unw_local_addr_space)));
};

constinit Lazy<Unwinder> the_unwinder;

std::string demangled(const char* name) {
  const std::unique_ptr<char, decltype(&free)> plain(
      std::string_view(name).starts_with("_Z") ? abi::__cxa_demangle(name, nullptr, nullptr, nullptr)
                                               : nullptr,
      free);
  return plain ? plain.get() : name;
}

// Reads the file's full symbol table, where dladdr knows only exported names.
std::string unexported_name(unw_word_t address) {
  const Unwinder& unwinder = the_unwinder.get();
  std::array<char, 512> name{};
  unw_word_t offset = 0;
  unw_proc_info_t function{};
  const bool found =
      unwinder.accessors(*unwinder.space)
              ->get_proc_name(*unwinder.space, address, name.data(), name.size(), &offset, nullptr) == 0 &&
      unwinder.function_at(*unwinder.space, address, &function, nullptr) == 0;
  // In a stripped file the nearest name is some other function's.
  return found && function.start_ip == address - offset ? demangled(name.data()) : "";
}

// "alloc_block" from "c10::(anonymous namespace)::Allocator<int>::alloc_block(int) const".
std::string unqualified(std::string_view function) {
  std::string name;
  int depth = 0;
  for (const char c : function.substr(0, function.rfind(')'))) {
    depth += c == '(' || c == '<' || c == '{' ? 1 : 0;
    if (depth == 0 && (c == ':' || c == ' ')) {
      name.clear();
    } else if (depth == 0) {
      name += c;
    }
    depth -= c == ')' || c == '>' || c == '}' ? 1 : 0;
  }
  return name;
}

struct Place {
  explicit Place(void* return_address) : call(static_cast<char*>(return_address) - 1) { dladdr(call, &info); }

  [[nodiscard]] std::string_view file() const {
    const std::string_view path = info.dli_fname != nullptr ? info.dli_fname : "?";
    return path.substr(path.rfind('/') + 1);
  }
  [[nodiscard]] std::string function() const {
    return info.dli_sname != nullptr ? demangled(info.dli_sname)
                                     : unexported_name(reinterpret_cast<unw_word_t>(call));
  }

  char* call;
  Dl_info info{};
};

}  // namespace

Stack Stack::capture() {
  Stack stack;
  const Unwinder& unwinder = the_unwinder.get();
  if (unwinder.backtrace == nullptr) return stack;
  stack.returns_.resize(kMostFrames);
  stack.returns_.resize(std::max(0, unwinder.backtrace(stack.returns_.data(), kMostFrames)));
  std::erase_if(stack.returns_, is_ours);
  return stack;
}

std::vector<std::string> Stack::frames() const {
  std::vector<std::string> frames;
  for (void* address : returns_) {
    const Place place(address);
    const auto location =
        fmt::format("{}+{:#x}", place.file(), place.call - static_cast<char*>(place.info.dli_fbase));
    const std::string function = place.function();
    frames.push_back(function.empty() ? location : fmt::format("{} ({})", function, location));
  }
  return frames;
}

std::string Stack::summary() const {
  std::vector<std::string> steps;
  std::string_view previous;
  for (void* address : returns_) {
    const Place place(address);
    if (place.file() == previous || place.file().starts_with("libc.so")) continue;
    previous = place.file();
    if (steps.size() == kMostSteps) {
      steps.emplace_back("...");
      break;
    }
    const std::string brief = unqualified(place.function());
    steps.push_back(brief.empty() ? std::string(previous) : fmt::format("{} ({})", previous, brief));
  }
  return fmt::format("{}", fmt::join(steps.rbegin(), steps.rend(), " -> "));
}

}  // namespace gpuguard
