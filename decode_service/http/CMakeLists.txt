kvrelay_library(http DEPS kvrelay_server kvrelay_serving)

# Each subfolder NAME is a protocol, and the library kvrelay_http_NAME.
add_library(kvrelay_http_protocols INTERFACE)
file(GLOB lists CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} */CMakeLists.txt)
foreach(list ${lists})
  cmake_path(GET list PARENT_PATH protocol)
  add_subdirectory(${protocol})
  target_link_libraries(kvrelay_http_protocols INTERFACE kvrelay_http_${protocol})
endforeach()
