#include "shim/system/stack.h"

#include <cxxabi.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <unistd.h>
#include <unwind.h>

#define UNW_LOCAL_ONLY
#include <libunwind.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <map>

#include "policy/base/files.h"
#include "policy/base/guarded.h"
#include "policy/base/lazy.h"
#include "policy/base/readable.h"
#include "policy/base/text.h"
#include "shim/system/libraries.h"

#define QUOTE_EXPANDED(name) QUOTE(name)
#define QUOTE(name) #name

namespace gpuguard {
namespace {

constexpr std::size_t kMostFrames = 96;
constexpr std::size_t kLongestFunction = 300;
constexpr std::size_t kMostSteps = 4;

// Fills those of the standard descriptors that the program has closed, so that no pipe of libunwind's gets
// one.
class StandardDescriptorsHeld {
 public:
  StandardDescriptorsHeld() {
    do {
      held_.push_back(open("/", O_PATH | O_CLOEXEC));
    } while (held_.back() >= 0 && held_.back() < STDERR_FILENO);
  }
  StandardDescriptorsHeld(const StandardDescriptorsHeld&) = delete;
  StandardDescriptorsHeld& operator=(const StandardDescriptorsHeld&) = delete;
  ~StandardDescriptorsHeld() { std::ranges::for_each(held_, close); }

 private:
  std::vector<int> held_;
};

Library load_libunwind() {
  // Its cache is freed so late in a thread's end that ThreadSanitizer crashes.
  if (global_definition("__tsan_init") != nullptr) return Library::load("");
  const std::string own = path_holding(reinterpret_cast<const void*>(&load_libunwind));
  const std::string beside = own.substr(0, own.rfind('/') + 1) + "gpuguard/libunwind.so.8";
  return Library::load(access(beside.c_str(), R_OK) == 0 ? beside : "libunwind.so.8");
}

// libunwind's own reader checks addresses by writing them to a pipe that it keeps open. A program that closes
// every descriptor reuses those numbers, and the bytes would land in its files.
int read_word(unw_addr_space_t /*space*/, unw_word_t address, unw_word_t* value, int is_write,
              void* /*cursor*/) {
  auto* word = reinterpret_cast<unw_word_t*>(address);  // NOLINT(*int-to-ptr)
  if (!is_readable(word)) return -UNW_EINVAL;
  std::memcpy(is_write != 0 ? word : value, is_write != 0 ? value : word, sizeof *word);
  return 0;
}

// Loaded and not linked: in the global scope it would take over the program's _Unwind_ functions.
struct Unwinder {
  Unwinder() {
    const StandardDescriptorsHeld held;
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
  if (!unwinder.library) return "";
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

std::string to_text(const PythonLine& at) {
  return fmt::format("{}:{} in {}", at.file, at.line, at.function);
}

struct Place {
  explicit Place(void* return_address) : call(static_cast<char*>(return_address) - 1) { dladdr(call, &info); }

  [[nodiscard]] std::string_view file() const {
    return file_name(info.dli_fname != nullptr ? info.dli_fname : "?");
  }
  [[nodiscard]] std::string function() const {
    return info.dli_sname != nullptr ? demangled(info.dli_sname)
                                     : unexported_name(reinterpret_cast<unw_word_t>(call));
  }

  char* call;
  Dl_info info{};
};

// Naming a frame in a large library takes about a millisecond, and stacks share most of theirs.
// The key is an address and its library's record, which tells that library from a later one.
using FrameNames = Guarded<std::map<std::pair<void*, const void*>, std::string>>;
constinit Lazy<FrameNames> the_names;

std::string frame_at(void* address) {
  FrameNames& names = the_names.get();
  const std::pair key(address, library_record(address));
  // Not waited for: after a fork, its holder may be gone.
  if (const auto known = names.try_lock(); known && (*known)->contains(key)) return (*known)->at(key);
  const Place place(address);
  const auto location =
      fmt::format("{}+{:#x}", place.file(), place.call - static_cast<char*>(place.info.dli_fbase));
  const std::string function = place.function().substr(0, kLongestFunction);
  std::string frame = function.empty() ? location : fmt::format("{} ({})", function, location);
  if (const auto known = names.try_lock()) (*known)->emplace(key, frame);
  return frame;
}

}  // namespace

std::size_t capture_native(std::span<void*> returns) {
  const auto backtrace = the_unwinder.get().backtrace;
  if (backtrace != nullptr) return std::max(0, backtrace(returns.data(), static_cast<int>(returns.size())));
  std::span<void*> rest = returns;
  const auto add_frame = [](_Unwind_Context* frame, void* into) {
    auto& room = *static_cast<std::span<void*>*>(into);
    if (room.empty() || _Unwind_GetIP(frame) == 0) return _URC_END_OF_STACK;
    room.front() = reinterpret_cast<void*>(_Unwind_GetIP(frame));  // NOLINT(*int-to-ptr)
    room = room.subspan(1);
    return _URC_NO_REASON;
  };
  _Unwind_Backtrace(add_frame, &rest);
  return returns.size() - rest.size();
}

Stack Stack::capture() {
  std::vector<void*> returns(kMostFrames);
  std::vector<PythonFrame> python(kMostFrames);
  returns.resize(capture_native(returns));
  python.resize(capture_python(python));
  return {returns, python};
}

Stack::Stack(std::span<void* const> returns, std::span<const PythonFrame> python) {
  for (const PythonFrame& frame : python) python_.push_back({frame.file(), frame.line(), frame.function()});
  const void* interpreter = python.empty() ? nullptr : library_record(python_interpreter());
  for (void* address : returns) {
    if (interpreter != nullptr && library_record(address) == interpreter) break;
    if (!is_ours(address)) returns_.push_back(address);
  }
}

std::string Stack::caller() const { return returns_.empty() ? "" : path_holding(returns_.front()); }

std::vector<std::string> Stack::frames() const {
  auto frames = native_frames();
  std::ranges::move(python_frames(), std::back_inserter(frames));
  return frames;
}

std::vector<std::string> Stack::native_frames() const {
  std::vector<std::string> frames;
  std::ranges::transform(returns_, std::back_inserter(frames), frame_at);
  return frames;
}

std::vector<std::string> Stack::python_frames() const {
  std::vector<std::string> frames;
  std::ranges::transform(python_, std::back_inserter(frames), to_text);
  return frames;
}

std::string Stack::summary() const {
  std::vector<std::string> steps;
  std::string_view previous;
  for (void* address : returns_) {
    const Place place(address);
    if (place.file() == previous || place.file().starts_with("libc.so") || place.file().starts_with("libffi"))
      continue;
    previous = place.file();
    if (steps.size() == kMostSteps) {
      steps.emplace_back("...");
      break;
    }
    const std::string brief = unqualified(place.function());
    steps.push_back(brief.empty() ? std::string(previous) : fmt::format("{} ({})", previous, brief));
  }
  if (!python_.empty()) {
    const auto own = std::ranges::find_if_not(python_, is_installed_python, &PythonLine::file);
    steps.push_back(to_text(own != python_.end() ? *own : python_.front()));
  }
  return fmt::format("{}", fmt::join(steps.rbegin(), steps.rend(), " -> "));
}

}  // namespace gpuguard
