add_library(report STATIC analysis.cpp page.cpp perfetto.cpp records.cpp summary.cpp)
target_link_libraries(report PUBLIC policy PRIVATE headers::json)
