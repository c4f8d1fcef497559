# The toolkit's stub fails cuGetErrorName too, so the names come from the header.
file(STRINGS ${cuda_INCLUDE_DIR}/cuda.h error_lines REGEX "^ +CUDA_(ERROR_[A-Z0-9_]+|SUCCESS) += [0-9]+")
list(TRANSFORM error_lines REPLACE "^ +([A-Z0-9_]+) += ([0-9]+).*" "case \\2: return \"\\1\"\\\\;")
list(JOIN error_lines "\n" error_cases)
file(GENERATE OUTPUT driver_error_names.inc CONTENT "${error_cases}\n")

# Everything but the loader's own hooks, so that sanitized tests can link it in.
add_library(shim_core OBJECT
  books/addresses.cpp books/admission.cpp books/array_size.cpp books/cards.cpp books/contexts.cpp
  books/estimates.cpp books/accounts.cpp books/context_size.cpp books/meter.cpp books/nvml_reader.cpp books/nvml_view.cpp books/paging.cpp
  books/pools.cpp books/queued_frees.cpp books/streams.cpp books/virtual_memory.cpp books/waiting.cpp
  explain/at_exit.cpp explain/explain.cpp explain/loads.cpp explain/observers.cpp
  loader/holes.cpp loader/hooks.cpp loader/image.cpp loader/libraries.cpp loader/namespaces.cpp
  loader/real_loader.cpp loader/resolver.cpp
  log/calls.cpp log/error_names.cpp log/log.cpp log/output.cpp log/python_stack.cpp log/render.cpp log/stack.cpp
  trace/trace.cpp trace/trace_file.cpp
  environment.cpp growth.cpp lineage.cpp session.cpp spare_stack.cpp)
target_compile_definitions(shim_core PUBLIC ${GPUGUARD_EVERY_ABI})
target_include_directories(shim_core PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(shim_core PUBLIC diagnosis policy headers::cuda headers::nvml headers::spdlog headers::json
  headers::unwind Threads::Threads ${CMAKE_DL_LIBS})

add_library(gpuguard SHARED
  loader/dlopen.cpp loader/dlsym.cpp loader/loader_lock.cpp loader/redirect.cpp loader/sanitizer.cpp)
target_link_libraries(gpuguard PRIVATE shim_core)
target_link_options(gpuguard PRIVATE -static-libstdc++ -static-libgcc
  LINKER:--exclude-libs,ALL LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map
  LINKER:--gc-sections LINKER:--as-needed LINKER:-Bsymbolic-functions LINKER:-z,defs LINKER:-z,nodelete)
set_target_properties(shim_core gpuguard PROPERTIES CXX_VISIBILITY_PRESET hidden)
set_target_properties(gpuguard PROPERTIES LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)

if(unwind_LIBRARY)
  configure_file(${unwind_LIBRARY} ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/gpuguard/libunwind.so.8 COPYONLY)
endif()
