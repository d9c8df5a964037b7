#include "fs/client/charges.h"

int charges_open(struct charges *charges, const char *path, const struct spillfs_options *options)
{
    *charges = (struct charges){.options = *options};
    int error = buffer_open_node(path, SPILLFS_READ, &charges->node)
                    ?: buffer_session(charges->node, &charges->session);
    if (error)
        charges_close(charges);
    return error;
}

void charges_close(struct charges *charges)
{
    if (charges->session)
        session_put(charges->session);
    spillfs_close(charges->node);
    charges->session = NULL;
    charges->node = NULL;
}

static int ask(const struct charges *charges, enum wire_op op, enum spillfs_tier tier,
               uint64_t bytes, struct call *call)
{
    struct spillfs_options options = charges->options;
    options.tier = tier;
    return buffer_call(charges->node, charges->session, op, &options,
                       (struct wire_range){.length = bytes}, call);
}

int charges_add(const struct charges *charges, enum spillfs_tier tier, uint64_t bytes)
{
    struct call call;
    return bytes ? ask(charges, WIRE_CHARGE, tier, bytes, &call) : 0;
}

void charges_remove(const struct charges *charges, enum spillfs_tier tier, uint64_t bytes)
{
    struct spillfs_options options = charges->options;
    options.tier = tier;
    if (bytes)
        buffer_give_back(charges->node, charges->session, WIRE_UNCHARGE, &options, bytes);
}

int charges_budget(const struct charges *charges, enum spillfs_tier tier, uint64_t *bytes)
{
    struct call call;
    int error = ask(charges, WIRE_BUDGET, tier, 0, &call);
    *bytes = error ? 0 : call.budget;
    return error;
}
