// Finds real functions among the loaded libraries. Nothing here goes through our own dlsym hook.
#pragma once

#include <atomic>
#include <string>
#include <vector>

#include "shim/system/real_loader.h"

namespace gpuguard {

// The dlsym that the program would call without us. It never gives a wrapper.
Dlsym next_dlsym();

// The real function, if `function` is one of our wrappers for `symbol`. Otherwise `function` itself.
void* unwrap(const char* symbol, void* function);
// Whoever makes wrappers sets this before it hands one out.
using Unwrapper = void* (*)(const char* symbol, void* function);
inline constinit std::atomic<Unwrapper> unwrapper = nullptr;

// The first definition in the global scope, the program's own included.
void* global_definition(const char* name);

// The first definition after ours in the global scope.
void* next_definition(const char* name);

// What `name` would mean to the code at `caller` without us: the global scope, then its own dependencies.
void* definition_for(const void* caller, const char* name);

// The first definition in any loaded library, RTLD_LOCAL ones too.
void* any_definition(const char* name);

// Null outside any library.
const link_map* map_holding(const void* address);

bool is_ours(const void* address);
bool is_our_handle(const void* handle);
bool is_in_program(const void* address);

std::vector<std::string> loaded_libraries();

// The same for every address in one library, and null outside any. Unlike dladdr, it reads no symbol table.
const void* library_record(const void* address);

// The path of the library or program that holds `address`, or "" if none does.
std::string path_holding(const void* address);

// A reference to a library. Failures leave nothing behind for dlerror.
class Library {
 public:
  static Library load(const std::string& name, Lmid_t namespace_id = LM_ID_BASE);
  static Library already_loaded(const std::string& name, Lmid_t namespace_id = LM_ID_BASE);
  static Library holding(const void* address);

  Library(const Library&) = delete;
  Library& operator=(const Library&) = delete;
  ~Library();

  explicit operator bool() const { return handle_ != nullptr; }

  // Null if the library is missing, or lacks the name.
  [[nodiscard]] void* find(const char* name) const;

  // For our own calls. A preload behind us sees them as it sees the program's, so its own count stays right.
  template <class Function>
  [[nodiscard]] Function* function(const char* name) const {
    return reinterpret_cast<Function*>(find_through_preloads(name));
  }

  // Keeps the library loaded for good, for pointers into it that are kept.
  void pin() { handle_ = nullptr; }

 private:
  Library(const std::string& name, int flags, Lmid_t namespace_id);

  [[nodiscard]] void* find_through_preloads(const char* name) const;

  void* handle_;
  Lmid_t namespace_id_;
};

}  // namespace gpuguard
