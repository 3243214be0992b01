set(ops ${PROJECT_SOURCE_DIR}/ops)
shardwright_gtest(philox_test SOURCES philox_test.cpp ${ops}/random/philox.cpp ${ops}/random/philox_plan.cpp
                  ${PROJECT_SOURCE_DIR}/plugin/layout/index_set.cpp LIBRARIES torch::cpu)
