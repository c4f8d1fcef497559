add_executable(fill_card fill_card.cpp)
target_link_libraries(fill_card PRIVATE headers::cuda ${CMAKE_DL_LIBS})
set_target_properties(fill_card PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
