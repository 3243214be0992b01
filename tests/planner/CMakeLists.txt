if(NOT TARGET shardwright_planner)
  return()
endif()

shardwright_gtest(planner_tests SOURCES cost_test.cpp files_test.cpp galvatron_test.cpp search_test.cpp
                  LIBRARIES shardwright_planner)
# The time goes in the library, so the tests themselves are built the quick way.
target_compile_options(planner_tests PRIVATE -O0)
