add_library(policy STATIC
  amount.cpp bytes.cpp duration.cpp files.cpp growth.cpp implicit_memory.cpp job.cpp limit.cpp settings.cpp
  site.cpp text.cpp view.cpp visible_devices.cpp ledger/files.cpp ledger/reader.cpp ledger/share.cpp)
target_link_libraries(policy PUBLIC headers::fmt headers::robin_map Threads::Threads)
set_target_properties(policy PROPERTIES CXX_VISIBILITY_PRESET hidden)
