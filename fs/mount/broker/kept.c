/* The files that each client has open, whose data must outlast their names. */
#include "fs/mount/broker/broker.h"

#include <stdlib.h>

struct kept_node {
    uint64_t inode;
    struct node *node; /* held once */
    uint64_t count;
};

static int add_first(struct client *client, struct node *node)
{
    if (client->kept.count >= WIRE_MAX_KEPT)
        return -EMFILE;
    struct kept_node *kept = malloc(sizeof *kept);
    if (!kept)
        return -ENOMEM;
    *kept = (struct kept_node){node->inode, node, 1};
    int error = idmap_add(&client->kept, kept);
    if (error)
        free(kept);
    return error;
}

int kept_add(struct client *client, struct node *node)
{
    pthread_mutex_lock(&client->broker->lock);
    struct kept_node *kept = idmap_find(&client->kept, node->inode);
    int error = kept ? 0 : add_first(client, node);
    if (kept)
        kept->count++;
    pthread_mutex_unlock(&client->broker->lock);
    if (kept || error)
        node_release(client->broker->fs, node);
    return error;
}

bool kept_drop(struct client *client, uint64_t inode)
{
    pthread_mutex_lock(&client->broker->lock);
    struct kept_node *kept = idmap_find(&client->kept, inode);
    bool found = kept != NULL;
    bool last = kept && --kept->count == 0;
    if (last)
        idmap_remove(&client->kept, inode);
    pthread_mutex_unlock(&client->broker->lock);
    if (last) {
        node_release(client->broker->fs, kept->node);
        free(kept);
    }
    return found;
}

void kept_free(struct client *client)
{
    struct kept_node *kept;
    for (size_t at = 0; (kept = idmap_next(&client->kept, &at));) {
        node_release(client->broker->fs, kept->node);
        free(kept);
    }
    idmap_free(&client->kept);
}
