// Loaded code. From PTX it reads the sizes of one global and one local byte array, and runs nothing.
#include <cstring>

#include "tools/simulator/driver/state.h"

struct CUmod_st {
  CUcontext context;
  gpusim::Size global_size;
  gpusim::Size local_size;
  bool calls_malloc;
  bool is_on_card = false;
};

namespace gpusim {
namespace {

const char* find_in(const void* image, const char* words) {
  const auto* text = static_cast<const char*>(image);
  return std::strncmp(text, ".version", 8) == 0 ? std::strstr(text, words) : nullptr;
}

Size array_size(const void* image, const char* space) {
  const char* declaration = find_in(image, space);
  const char* bracket = declaration != nullptr ? std::strchr(declaration, '[') : nullptr;
  return bracket != nullptr ? std::strtoull(bracket + 1, nullptr, 10) : 0;
}

void put_on_card(CUmod_st& module) {
  if (!module.is_on_card) resize_implicit(module.context, 0, module.global_size);
  module.is_on_card = true;
}

// A library takes no memory until it is first used.
template <class Handle>
CUresult load(const char* symbol, Handle* handle, const void* image) {
  return call(symbol, [&] {
    require(handle != nullptr && image != nullptr);
    CUmod_st module{current_context(), round_up(array_size(image, ".global .align"), kBlock),
                    array_size(image, ".local .align"), find_in(image, "malloc") != nullptr};
    if (std::is_same_v<Handle, CUmodule>) put_on_card(module);
    *handle = reinterpret_cast<Handle>(new CUmod_st(module));
  });
}

CUresult unload(const char* symbol, CUmodule module) {
  return call(symbol, [&] {
    require(module != nullptr);
    if (module->context->is_live && module->is_on_card)
      resize_implicit(module->context, module->global_size, 0);
    delete module;
  });
}

}  // namespace
}  // namespace gpusim

using namespace gpusim;

extern "C" {

CUresult cuModuleLoadData(CUmodule* module, const void* image) { return load(__func__, module, image); }
CUresult cuModuleLoadFatBinary(CUmodule* module, const void* image) { return load(__func__, module, image); }
CUresult cuModuleLoadDataEx(CUmodule* module, const void* image, unsigned /*count*/,
                            CUjit_option* /*options*/, void** /*values*/) {
  return load(__func__, module, image);
}
CUresult cuLibraryLoadData(CUlibrary* library, const void* image, CUjit_option* /*jit_options*/,
                           void** /*jit_values*/, unsigned /*jit_count*/, CUlibraryOption* /*options*/,
                           void** /*values*/, unsigned /*count*/) {
  return load(__func__, library, image);
}

CUresult cuModuleUnload(CUmodule module) { return unload(__func__, module); }
CUresult cuLibraryUnload(CUlibrary library) { return unload(__func__, reinterpret_cast<CUmodule>(library)); }

CUresult cuLibraryGetModule(CUmodule* module, CUlibrary library) {
  return call(__func__, [&] {
    require(library != nullptr);
    store(module, reinterpret_cast<CUmodule>(library));
    put_on_card(**module);
  });
}

CUresult cuLibraryGetKernel(CUkernel* kernel, CUlibrary library, const char* /*name*/) {
  return call(__func__, [&] { store(kernel, reinterpret_cast<CUkernel>(library)); });
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* /*name*/) {
  return call(__func__, [&] { store(function, reinterpret_cast<CUfunction>(module)); });
}

// A kernel that needs a heap, or a larger stack, takes it for good.
CUresult cuLaunchKernel(CUfunction function, unsigned /*grid_x*/, unsigned /*grid_y*/, unsigned /*grid_z*/,
                        unsigned /*block_x*/, unsigned /*block_y*/, unsigned /*block_z*/, unsigned /*shared*/,
                        CUstream /*stream*/, void** /*parameters*/, void** /*extra*/) {
  return call(__func__, [&] {
    require(function != nullptr, CUDA_ERROR_INVALID_HANDLE);
    CUmod_st& module = *reinterpret_cast<CUmodule>(function);
    put_on_card(module);
    const Size needed = module.local_size;
    if (module.calls_malloc) make_heap(current_context());
    if (needed > current_context()->limits[CU_LIMIT_STACK_SIZE])
      set_limit(current_context(), CU_LIMIT_STACK_SIZE, needed);
  });
}

}  // extern "C"
