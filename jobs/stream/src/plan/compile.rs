//! Giving a query its plan, and the places in its streams from which that reads.

use datafusion::{execution::SessionState, logical_expr::LogicalPlan};
use dunlin_gossip::codec;
use dunlin_query::{
    Catalog, Table,
    stream::{Kind, Query},
};

use super::{Origin, Plan, prepare::prepare, stages::cut};
use crate::{
    Result,
    book::{Cursor, Header},
    folder,
};

/// Where a query that starts now begins in `table`: where its `former` plan did, if that read it.
async fn start_in(catalog: &Catalog, table: &Table, former: &Plan) -> Result<Cursor> {
    let kept = former.stages.iter().flat_map(|it| &it.branches).find_map(|it| match it.origin {
        Origin::Table { id, start, .. } if id == table.id => start,
        _ => None,
    });
    let files = catalog.store.files();
    let file = files.snapshot(&folder::log(table)?).await?;
    let position = Header::last(files, file.as_ref()).await?.position;
    Ok(kept.unwrap_or(Cursor { position, offset: file.map_or(0, |it| it.summary.size) }))
}

pub async fn compile(
    catalog: &Catalog,
    plan: LogicalPlan,
    session: &SessionState,
    query: &mut Query,
) -> Result<()> {
    let (mut plan, tables) = cut(&prepare(plan, session)?, session, query.fragments)?;
    let former = if query.plan.is_empty() { Plan::default() } else { Plan::of(query)? };
    for table in tables.values().filter(|it| query.starts_now && it.kind() == Kind::Stream) {
        let now = start_in(catalog, table, &former).await?;
        for branch in plan.stages.iter_mut().flat_map(|it| &mut it.branches) {
            if let Origin::Table { id, start, .. } = &mut branch.origin
                && *id == table.id
            {
                *start = Some(now);
            }
        }
    }
    query.inputs = tables.values().map(|it| (it.name.clone(), it.id)).collect();
    query.plan = codec::encode(&plan);
    Ok(())
}
