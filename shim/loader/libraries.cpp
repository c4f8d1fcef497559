#include "shim/loader/libraries.h"

#include <dlfcn.h>
#include <link.h>

#include <array>
#include <atomic>
#include <span>
#include <string_view>

#include "policy/files.h"
#include "policy/glibc.h"

// Placed by the linker around this library's code.
extern "C" [[gnu::visibility("hidden")]] const char __ehdr_start, __etext;  // NOLINT(*reserved-identifier)

namespace gpuguard {
namespace {

const link_map* map_holding(const void* address) {
  Dl_info info;
  link_map* map = nullptr;
  return dladdr1(address, &info, reinterpret_cast<void**>(&map), RTLD_DL_LINKMAP) != 0 ? map : nullptr;
}

void* without_stale_error(void* result) {
  if (result == nullptr) next_loader().error();
  return result;
}

// "libcublas.so.12" from ".../libcublas.so.12.9.1", split after the "so".
std::pair<std::string, std::string> name_and_major(const void* address) {
  const std::string file(file_name(path_holding(address)));
  const auto so = file.find(".so.");
  if (so == std::string::npos) return {file, ""};
  return {file.substr(0, so), file.substr(so + 4, file.find('.', so + 4) - so - 4)};
}

}  // namespace

Dlsym next_dlsym() {
  static constinit std::atomic<Dlsym> next = nullptr;
  Dlsym found = next.load(std::memory_order_relaxed);
  if (found == nullptr) [[unlikely]] {
    // Another interposer may come after us.
    found = reinterpret_cast<Dlsym>(glibc_dlsym()(RTLD_NEXT, "dlsym"));
    next.store(found, std::memory_order_relaxed);
  }
  return found;
}

NextLoader next_loader() {
  static constinit std::array<std::atomic<void*>, 3> next{};
  if (next[2].load(std::memory_order_acquire) == nullptr) [[unlikely]] {
    next[0] = next_dlsym()(RTLD_NEXT, "dlopen");
    next[1] = next_dlsym()(RTLD_NEXT, "dlclose");
    next[2] = next_dlsym()(RTLD_NEXT, "dlerror");
  }
  return {reinterpret_cast<decltype(NextLoader::open)>(next[0].load()),
          reinterpret_cast<decltype(NextLoader::close)>(next[1].load()),
          reinterpret_cast<decltype(NextLoader::error)>(next[2].load())};
}

void* global_definition(const char* name) { return without_stale_error(next_dlsym()(RTLD_DEFAULT, name)); }

void* next_definition(const char* name) { return without_stale_error(next_dlsym()(RTLD_NEXT, name)); }

void* definition_for(const void* caller, const char* name) {
  void* global = next_definition(name);
  void* own = Library::holding(caller).find(name);
  if (global == nullptr || own == nullptr) return global != nullptr ? global : own;
  // Symbol versions keep a caller built for cuBLAS 11 away from a global cuBLAS 12, and so must we.
  const auto [global_name, global_major] = name_and_major(global);
  const auto [own_name, own_major] = name_and_major(own);
  return global_name == own_name && global_major != own_major ? own : global;
}

void* any_definition(const char* name) {
  for (const std::string& path : loaded_libraries()) {
    if (void* found = Library::already_loaded(path).find(name)) return found;
  }
  return nullptr;
}

bool is_ours(const void* address) { return address >= &__ehdr_start && address < &__etext; }

bool is_our_handle(const void* handle) {
  static constinit std::atomic<const void*> own = nullptr;
  if (own.load(std::memory_order_relaxed) == nullptr) own = map_holding(&__ehdr_start);
  return handle == own.load(std::memory_order_relaxed);
}

bool is_in_program(const void* address) {
  const link_map* map = map_holding(address);
  return map != nullptr && *map->l_name == '\0';
}

std::vector<std::string> loaded_libraries() {
  std::vector<std::string> paths;
  dl_iterate_phdr(
      [](dl_phdr_info* info, std::size_t, void* into) {
        if (*info->dlpi_name != '\0')
          static_cast<std::vector<std::string>*>(into)->emplace_back(info->dlpi_name);
        return 0;
      },
      &paths);
  return paths;
}

const void* library_record(const void* address) {
  std::pair<ElfW(Addr), const void*> search(reinterpret_cast<ElfW(Addr)>(address), nullptr);
  dl_iterate_phdr(
      [](dl_phdr_info* info, std::size_t, void* data) {
        auto& [wanted, found] = *static_cast<decltype(search)*>(data);
        for (const ElfW(Phdr) & segment : std::span(info->dlpi_phdr, info->dlpi_phnum)) {
          if (segment.p_type == PT_LOAD && wanted - info->dlpi_addr - segment.p_vaddr < segment.p_memsz)
            found = info->dlpi_name;
        }
        return found != nullptr ? 1 : 0;
      },
      &search);
  return search.second;
}

std::string path_holding(const void* address) {
  Dl_info info;
  return dladdr(address, &info) != 0 && info.dli_fname != nullptr ? info.dli_fname : "";
}

Library::Library(const std::string& name, int flags)
    : handle_(name.empty()
                  ? nullptr
                  : without_stale_error(next_loader().open(name.c_str(), RTLD_LAZY | RTLD_LOCAL | flags))) {}

Library::~Library() {
  if (handle_ != nullptr) next_loader().close(handle_);
}

Library Library::load(const std::string& name) { return {name, 0}; }

Library Library::already_loaded(const std::string& name) { return {name, RTLD_NOLOAD}; }

Library Library::holding(const void* address) {
  const link_map* map = map_holding(address);
  return already_loaded(map != nullptr ? map->l_name : "");
}

void* Library::find(const char* name) const {
  void* found = handle_ != nullptr ? without_stale_error(next_dlsym()(handle_, name)) : nullptr;
  return is_ours(found) ? nullptr : found;
}

}  // namespace gpuguard
