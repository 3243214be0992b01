if(NOT TARGET shardwright_planner)
  return()
endif()

add_executable(shardwright_command inputs.cpp main.cpp options.cpp plan_commands.cpp process.cpp profile_commands.cpp
                                   report.cpp)
target_link_libraries(shardwright_command PRIVATE shardwright_planner)
set_target_properties(shardwright_command PROPERTIES OUTPUT_NAME shardwright INSTALL_RPATH "")

if(DEFINED SKBUILD_SCRIPTS_DIR)
  install(TARGETS shardwright_command DESTINATION ${SKBUILD_SCRIPTS_DIR})
else()
  install(TARGETS shardwright_command DESTINATION bin)
endif()
