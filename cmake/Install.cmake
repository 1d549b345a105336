# What `cmake --install` and the packages hold: the component `programs`, and `dev`, the client
# library for find_package(kvrelay).

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(programs kvrelay kvrelay-prefill kvrelay-decode kvrelay-grammar kvrelay-load kvrelay-bench)
set(data_dir ${CMAKE_INSTALL_DATADIR}/kvrelay)
install(TARGETS ${programs} COMPONENT programs)
install(DIRECTORY proto DESTINATION ${data_dir} COMPONENT programs FILES_MATCHING PATTERN *.proto)
install(DIRECTORY models/tiny DESTINATION ${data_dir}/models COMPONENT programs)
include(${CMAKE_CURRENT_LIST_DIR}/Licences.cmake)

# bash-completion loads a file of the command's name at the first Tab.
foreach(program kvrelay kvrelay-prefill kvrelay-decode)
  set(script ${PROJECT_BINARY_DIR}/completions/${program})
  file(CONFIGURE OUTPUT ${script}
       CONTENT "complete -o default -C '${program} --complete' ${program}\n")
  install(FILES ${script} DESTINATION ${CMAKE_INSTALL_DATADIR}/bash-completion/completions
          COMPONENT programs)
endforeach()

# Adds to `objects` those of `library` and of all our libraries that it uses.
function(kvrelay_gather_objects library)
  if($<TARGET_OBJECTS:${library}> IN_LIST objects)
    return()
  endif()
  list(APPEND objects $<TARGET_OBJECTS:${library}>)
  get_target_property(dependencies ${library} LINK_LIBRARIES)
  list(FILTER dependencies INCLUDE REGEX "^kvrelay_")
  foreach(dependency ${dependencies})
    kvrelay_gather_objects(${dependency})
  endforeach()
  set(objects ${objects} PARENT_SCOPE)
endfunction()

# One archive, so that our inner libraries are no part of what users see.
kvrelay_gather_objects(kvrelay_client)
add_library(kvrelay_client_archive STATIC ${objects})
set_target_properties(kvrelay_client_archive PROPERTIES
                      OUTPUT_NAME kvrelay_client EXPORT_NAME client LINKER_LANGUAGE CXX)
target_compile_features(kvrelay_client_archive INTERFACE cxx_std_20)
# kvrelay-config.cmake finds the targets among these.
target_link_libraries(kvrelay_client_archive INTERFACE
  absl::statusor absl::strings absl::str_format protobuf::libprotobuf spdlog::spdlog
  $<INSTALL_INTERFACE:PkgConfig::kvrelay_dependencies>)

set(include_dir ${CMAKE_INSTALL_INCLUDEDIR}/kvrelay)
install(TARGETS kvrelay_client_archive EXPORT kvrelay-targets COMPONENT dev
        INCLUDES DESTINATION ${include_dir})
install(DIRECTORY ${PROJECT_BINARY_DIR}/proto/kvrelay DESTINATION ${include_dir} COMPONENT dev
        FILES_MATCHING PATTERN *.pb.h)

# Installs `header` and those of ours that it includes.
function(kvrelay_install_header header)
  cmake_path(GET header PARENT_PATH folder)
  install(FILES ${header} DESTINATION ${include_dir}/${folder} COMPONENT dev)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${header})
  file(STRINGS ${header} includes REGEX "^#include \"[a-z_/]+\\.h\"")
  list(TRANSFORM includes REPLACE ".*\"(.+)\".*" "\\1")
  foreach(included ${includes})
    kvrelay_install_header(${included})
  endforeach()
endfunction()
kvrelay_install_header(client/client.h)

set(config_dir ${CMAKE_INSTALL_LIBDIR}/cmake/kvrelay)
write_basic_package_version_file(kvrelay-config-version.cmake COMPATIBILITY SameMajorVersion)
install(EXPORT kvrelay-targets NAMESPACE kvrelay:: DESTINATION ${config_dir} COMPONENT dev)
install(FILES cmake/kvrelay-config.cmake ${PROJECT_BINARY_DIR}/kvrelay-config-version.cmake
        DESTINATION ${config_dir} COMPONENT dev)
install(FILES LICENSE DESTINATION ${CMAKE_INSTALL_DOCDIR}-dev RENAME copyright COMPONENT dev)

# Builds all that is installed.
add_custom_target(kvrelay_installed)
add_dependencies(kvrelay_installed ${programs} kvrelay_client_archive)

add_subdirectory(${CMAKE_CURRENT_LIST_DIR}/portable)
include(${CMAKE_CURRENT_LIST_DIR}/Deb.cmake)
