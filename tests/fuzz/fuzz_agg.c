/*
 * The aggregate's keys and expressions: two lines of text. What parses is planned over a column of
 * each kind, and a query that can be planned whole must also go through partial, merge and final.
 */
#include "gpu/ops/agg/agg.h"
#include "gpu/ops/agg/explain.h"

#include <stdlib.h>

static void require(bool condition)
{
    if (!condition)
        abort();
}

static void make_schema(struct ArrowSchema *schema)
{
    static const char *const fields[][2] = {
        {"l", "k"}, {"g", "v"}, {"u", "s"},   {"d:30,2", "d"},  {"b", "a b"},      {"vz", "`"},
        {"n", "*"}, {"C", "V"}, {"tin", "1"}, {"+s", "nested"}, {"w:3", "v,true"}, {"e", ""},
    };
    int64_t count = sizeof(fields) / sizeof(*fields);
    require(!arrow_schema_init(schema, "+s", "", NULL, 0, count));
    for (int64_t i = 0; i < count; i++)
        require(!arrow_schema_init(schema->children[i], fields[i][0], fields[i][1], NULL, 0, 0));
}

/* On success the output's schema replaces `schema`. */
static bool plan(const struct agg_query *query, struct ArrowSchema *schema, bool from_state,
                 bool to_state)
{
    struct agg_stage stage = {.from_state = from_state, .to_state = to_state};
    struct arrow_error error = {""};
    struct agg_plan *plans[2];

    if (agg_plan_stages(query, schema, stage, plans, &error)) {
        require(error.text[0]);
        return false;
    }
    free(agg_explain(plans, schema));
    arrow_schema_release(schema);
    require(!arrow_schema_copy(&(plans[1] ?: plans[0])->schema, schema));
    agg_plan_destroy(plans[0]);
    agg_plan_destroy(plans[1]);
    return true;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    char *text = calloc(size + 1, 1), *aggs = text;
    struct arrow_error error;
    struct agg_query query;

    require(text);
    memcpy(text, data, size);
    const char *by = strsep(&aggs, "\n");
    if (agg_query_parse(by, aggs, &query, &error) == 0) {
        struct ArrowSchema whole, staged;
        make_schema(&whole);
        make_schema(&staged);
        if (plan(&query, &whole, false, false)) {
            require(plan(&query, &staged, false, true) && plan(&query, &staged, true, true) &&
                    plan(&query, &staged, true, false));
            require(arrow_same_type(&whole, &staged));
        }
        arrow_schema_release(&whole);
        arrow_schema_release(&staged);
        agg_query_free(&query);
    }
    free(text);
    return 0;
}
