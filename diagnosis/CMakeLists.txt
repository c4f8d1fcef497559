add_library(diagnosis STATIC
  diagnose.cpp isolated.cpp facts/facts.cpp facts/version.cpp nvml/calls.cpp nvml/reader.cpp
  probes/frameworks.cpp probes/kernel.cpp probes/libraries.cpp probes/nvml.cpp probes/process.cpp
  rules/access.cpp rules/compatibility.cpp rules/cudnn.cpp rules/kernel.cpp rules/libcuda.cpp rules/memory.cpp
  rules/process.cpp rules/rules.cpp)
target_link_libraries(diagnosis PUBLIC policy headers::json headers::nvml PRIVATE ${CMAKE_DL_LIBS})
target_compile_definitions(diagnosis PUBLIC NVML_NO_UNVERSIONED_FUNC_DEFS)
# It runs only after a failure, so it is kept small. At -Os fmt calls ceil, and every process would load libm.
target_compile_options(diagnosis PRIVATE -O1)
set_target_properties(diagnosis PROPERTIES CXX_VISIBILITY_PRESET hidden)
