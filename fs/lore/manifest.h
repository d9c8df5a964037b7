/* task.json, which docs/lore.md describes. Nothing in it is trusted until it has been parsed. */
#pragma once

#include "fs/lore/text.h"

#define LORE_MANIFEST_MAX_BYTES (256 << 20)

/* Adds the checksum, and returns the file's text; NULL if out of memory. */
char *lore_manifest_seal(json_t *manifest);

/*
 * These return the manifest, or NULL with an error that reads on from "the dump DIR ". Every member
 * that a replay uses then has its type, and every path stays inside the dump.
 */
json_t *lore_manifest_parse(const char *text, size_t size, struct lore_error *error);
json_t *lore_manifest_load(int dump, struct lore_error *error);
