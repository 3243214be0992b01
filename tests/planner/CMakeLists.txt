shardwright_sanitized(sanitized_planner LIKE shardwright_planner LIBRARIES sanitized_support)
file(GLOB planner_tests CONFIGURE_DEPENDS *_test.cpp)
shardwright_gtest(planner_tests SOURCES ${planner_tests} LIBRARIES sanitized_planner)
