// Finds real functions among the loaded libraries. Nothing here goes through our own dlsym hook.
#pragma once

#include <string>
#include <vector>

namespace gpuguard {

using Dlsym = void* (*)(void* handle, const char* name);

// The dlsym that the program would call without us. Allocates nothing of ours, so sanitizers can start.
Dlsym next_dlsym();

struct NextLoader {
  void* (*open)(const char* name, int flags);
  int (*close)(void* handle);
  char* (*error)();
};

// Likewise. Finding them clears dlerror, so the constructor does it first.
NextLoader next_loader();

// The first definition in the global scope, the program's own included.
void* global_definition(const char* name);

// The first definition after ours in the global scope.
void* next_definition(const char* name);

// What `name` would mean to the code at `caller` without us: the global scope, then its own dependencies.
void* definition_for(const void* caller, const char* name);

// The first definition in any loaded library, RTLD_LOCAL ones too.
void* any_definition(const char* name);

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
  static Library load(const std::string& name);
  static Library already_loaded(const std::string& name);
  static Library holding(const void* address);

  Library(const Library&) = delete;
  Library& operator=(const Library&) = delete;
  ~Library();

  explicit operator bool() const { return handle_ != nullptr; }

  // Null if the library is missing, or lacks the name.
  [[nodiscard]] void* find(const char* name) const;

  template <class Function>
  [[nodiscard]] Function* function(const char* name) const {
    return reinterpret_cast<Function*>(find(name));
  }

  // Keeps the library loaded for good, for pointers into it that are kept.
  void pin() { handle_ = nullptr; }

 private:
  Library(const std::string& name, int flags);

  void* handle_;
};

// One of a library's functions, which returns `Missing` if this version of the library lacks it.
template <class Function, auto Missing>
class Optional {
 public:
  Optional(const Library& library, const char* name) : function_(library.function<Function>(name)) {}

  template <class... Args>
  auto operator()(Args... args) const {
    return function_ != nullptr ? function_(args...) : Missing;
  }

 private:
  Function* function_;
};

}  // namespace gpuguard
