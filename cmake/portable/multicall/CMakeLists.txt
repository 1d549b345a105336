# Links the objects of four programs into one. No source is compiled a second time for this.

add_executable(multicall EXCLUDE_FROM_ALL main.cc)
foreach(program kvrelay-decode kvrelay-prefill kvrelay-bench kvrelay)
  # The program's one object file, with main() renamed to, say, kvrelay_decode_main().
  string(MAKE_C_IDENTIFIER ${program}_main entry)
  set(object ${CMAKE_CURRENT_BINARY_DIR}/${entry}.o)
  add_custom_command(OUTPUT ${object}
    COMMAND ${CMAKE_OBJCOPY} --redefine-sym main=${entry} $<TARGET_OBJECTS:${program}> ${object}
    DEPENDS ${program} $<TARGET_OBJECTS:${program}> VERBATIM)
  if(NOT program STREQUAL kvrelay)
    target_sources(multicall PRIVATE ${object})
  endif()
  get_target_property(libraries ${program} LINK_LIBRARIES)
  target_link_libraries(multicall PRIVATE ${libraries})
endforeach()

# The linker keeps the first copy that it meets of each inline function, and the command `kvrelay`
# is compiled without optimisation. So its object ends the link line, by when the workers' code has
# been taken from the libraries. The group makes the linker search them again for the command's.
set(command_object ${CMAKE_CURRENT_BINARY_DIR}/kvrelay_main.o)
set_property(TARGET multicall PROPERTY LINK_DEPENDS ${command_object})
target_link_options(multicall PRIVATE -Wl,--start-group)
set(CMAKE_CXX_STANDARD_LIBRARIES "\"${command_object}\" -Wl,--end-group")
add_custom_target(multicall_command DEPENDS ${command_object})
add_dependencies(multicall multicall_command)
