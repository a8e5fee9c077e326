add_library(amx_cache STATIC kv_cache.cc page_tree.cc state_pool.cc token_plan.cc)
target_link_libraries(amx_cache PRIVATE amx_settings)
