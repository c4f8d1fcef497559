add_library(policy STATIC
  amount.cpp bytes.cpp growth.cpp implicit_memory.cpp limit.cpp settings.cpp text.cpp view.cpp visible_devices.cpp)
target_link_libraries(policy PUBLIC headers::fmt headers::robin_map)
set_target_properties(policy PROPERTIES CXX_VISIBILITY_PRESET hidden)
