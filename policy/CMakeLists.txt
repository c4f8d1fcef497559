add_library(policy STATIC
  amount.cpp bytes.cpp duration.cpp files.cpp growth.cpp implicit_memory.cpp limit.cpp process.cpp settings.cpp
  site.cpp site_file.cpp text.cpp view.cpp visible_devices.cpp
  accounts/ancestry.cpp accounts/chain.cpp accounts/container.cpp accounts/job.cpp accounts/ledger.cpp
  accounts/recall.cpp accounts/segment.cpp accounts/share.cpp accounts/usage.cpp)
target_link_libraries(policy PUBLIC headers::fmt headers::robin_map Threads::Threads)
set_target_properties(policy PROPERTIES CXX_VISIBILITY_PRESET hidden)
