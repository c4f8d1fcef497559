#include "shim/system/libraries.h"

#include <dlfcn.h>
#include <link.h>

#include <atomic>
#include <span>
#include <string_view>

#include "policy/base/files.h"
#include "shim/system/namespaces.h"

// Placed by the linker around this library's code.
extern "C" [[gnu::visibility("hidden")]] const char __ehdr_start, __etext;  // NOLINT(*reserved-identifier)

namespace gpuguard {
namespace {

void* without_stale_error(void* result) {
  if (result == nullptr) glibc_loader().error();
  return result;
}

// By glibc's dlsym: another preload's may ignore the handle, or take RTLD_NEXT to mean after itself.
void* definition_in(void* handle, const char* name) {
  return unwrap(name, without_stale_error(glibc_loader().find(handle, name)));
}

void* open_quietly(const std::string& name, int flags, Lmid_t namespace_id) {
  if (name.empty()) return nullptr;
  return without_stale_error(namespace_id == LM_ID_BASE
                                 ? next_loader().open(name.c_str(), flags)
                                 : glibc_loader().open_in(namespace_id, name.c_str(), flags));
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
  return [](void* handle, const char* name) {
    void* found = unwrap(name, next_loader().find(handle, name));
    // A preload that hands out its own function by name gets our export of that name.
    return is_ours(found) ? next_definition(name) : found;
  };
}

void* global_definition(const char* name) { return definition_in(RTLD_DEFAULT, name); }

void* next_definition(const char* name) { return definition_in(RTLD_NEXT, name); }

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

void* unwrap(const char* symbol, void* function) {
  const Unwrapper known = is_ours(function) ? unwrapper.load() : nullptr;
  return known != nullptr ? known(symbol, function) : function;
}

const link_map* map_holding(const void* address) {
  Dl_info info;
  link_map* map = nullptr;
  return dladdr1(address, &info, reinterpret_cast<void**>(&map), RTLD_DL_LINKMAP) != 0 ? map : nullptr;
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

Library::Library(const std::string& name, int flags, Lmid_t namespace_id)
    : handle_(open_quietly(name, RTLD_LAZY | RTLD_LOCAL | flags, namespace_id)),
      namespace_id_(namespace_id) {}

Library::~Library() {
  if (handle_ != nullptr) next_loader().close(handle_);
}

Library Library::load(const std::string& name, Lmid_t namespace_id) { return {name, 0, namespace_id}; }

Library Library::already_loaded(const std::string& name, Lmid_t namespace_id) {
  return {name, RTLD_NOLOAD, namespace_id};
}

Library Library::holding(const void* address) {
  const link_map* map = map_holding(address);
  return already_loaded(map != nullptr ? map->l_name : "",
                        has_other_namespaces ? namespace_holding(address) : LM_ID_BASE);
}

void* Library::find(const char* name) const {
  void* found = handle_ != nullptr ? definition_in(handle_, name) : nullptr;
  return is_ours(found) ? nullptr : found;
}

void* Library::find_through_preloads(const char* name) const {
  void* own = find(name);
  if (own == nullptr || namespace_id_ != LM_ID_BASE || next_loader().find == glibc_loader().find) return own;
  void* theirs = without_stale_error(next_dlsym()(handle_, name));
  return theirs != nullptr ? theirs : own;
}

}  // namespace gpuguard
