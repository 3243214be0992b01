if(DEFINED SKBUILD_SCRIPTS_DIR)
  set(scripts ${SKBUILD_SCRIPTS_DIR})
else()
  set(scripts bin)
endif()

if(NOT TARGET shardwright_planner)
  install(PROGRAMS without_planner.py DESTINATION ${scripts} RENAME shardwright)
  return()
endif()

add_executable(shardwright_command inputs.cpp main.cpp options.cpp plan_commands.cpp process.cpp profile_commands.cpp
                                   report.cpp)
target_link_libraries(shardwright_command PRIVATE shardwright_planner)
set_target_properties(shardwright_command PROPERTIES OUTPUT_NAME shardwright INSTALL_RPATH "")
install(TARGETS shardwright_command DESTINATION ${scripts})
