shardwright_gtest(epilogue_test SOURCES epilogue_test.cpp LIBRARIES shardwright_plugin)
target_compile_options(epilogue_test PRIVATE -O0)
