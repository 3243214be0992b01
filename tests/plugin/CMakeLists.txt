shardwright_sanitized(sanitized_layout LIKE shardwright_layout)
shardwright_gtest(layout_tests SOURCES split_test.cpp layout_test.cpp LIBRARIES sanitized_layout)

add_subdirectory(../passes passes)
add_subdirectory(../philox philox)
