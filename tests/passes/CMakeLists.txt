shardwright_gtest(epilogue_test SOURCES epilogue_test.cpp ${PROJECT_SOURCE_DIR}/ops/fused/linear.cpp LIBRARIES torch::cpu)
target_compile_definitions(epilogue_test PRIVATE AT_PER_OPERATOR_HEADERS)
