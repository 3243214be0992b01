if(NOT TARGET shardwright_planner)
  return()
endif()

find_package(nlohmann_json REQUIRED)
shardwright_sanitized(sanitized_planner LIKE shardwright_planner LIBRARIES nlohmann_json::nlohmann_json)
shardwright_gtest(planner_tests SOURCES cost_test.cpp files_test.cpp galvatron_test.cpp search_test.cpp
                  LIBRARIES sanitized_planner)
