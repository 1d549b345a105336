# The page's files become string constants in page_files.h. The scripts are joined in this order,
# and each may use those before it.
set(scripts dom api conversation turn_view fork_tree chat workers timeline main)
list(TRANSFORM scripts APPEND .js)

# Sets `result` to the text of the files that follow.
function(kvrelay_read_page_files result)
  foreach(name ${ARGN})
    file(READ web/${name} text)
    string(APPEND joined "${text}")
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS web/${name})
  endforeach()
  set(${result} "${joined}" PARENT_SCOPE)
endfunction()

kvrelay_read_page_files(html index.html)
kvrelay_read_page_files(style page.css chat.css activity.css)
kvrelay_read_page_files(script ${scripts})
configure_file(page_files.h.in page_files.h @ONLY)

kvrelay_library(http_page DEPS kvrelay_http_sessions kvrelay_routing OpenSSL::Crypto)
target_include_directories(kvrelay_http_page SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
