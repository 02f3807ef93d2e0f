//! Expressions that outlive their script, users' functions included.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use arrow::datatypes::Schema;
use bytes::Bytes;
use datafusion::{
    common::tree_node::{TreeNode, TreeNodeRecursion},
    execution::TaskContext,
    logical_expr::ScalarUDF,
    physical_expr::{PhysicalExpr, ScalarFunctionExpr},
};
use datafusion_proto::{
    physical_plan::{from_proto::parse_physical_expr, to_proto::serialize_physical_expr},
    protobuf::PhysicalExprNode,
};
use dunlin_placement::Store;
use prost::Message;

use crate::{
    Error, Facilities,
    extract::Reader,
    host::Host,
    plan::{session::BLANK, wire::Codec},
    user::UserFunction,
};

pub fn encode_expr(expr: &Arc<dyn PhysicalExpr>) -> Result<Bytes, Error> {
    Ok(serialize_physical_expr(expr, &Codec(None))?.encode_to_vec().into())
}

pub fn has_user_code(function: &ScalarUDF) -> bool {
    function.inner().is::<UserFunction>()
}

/// Dropping it stops the users' code that it has decoded.
pub struct Evaluator {
    host: Arc<Host>,
    task: TaskContext,
}

impl Evaluator {
    pub fn new(store: &Store, facilities: Arc<Facilities>) -> Self {
        let host = Host::new(facilities, Reader::Client(store.files().clone().into()));
        Self { host, task: TaskContext::from(&*BLANK) }
    }

    /// Fails if it calls a function that cannot start on this node.
    pub fn decode(&self, bytes: &[u8], input: &Schema) -> Result<Arc<dyn PhysicalExpr>, Error> {
        let node = PhysicalExprNode::decode(bytes).map_err(|error| error.to_string())?;
        let expr = parse_physical_expr(&node, &self.task, input, &Codec(Some(self.host.clone())))?;
        expr.apply(|part| {
            let call = part.downcast_ref::<ScalarFunctionExpr>();
            let function = call.and_then(|it| it.fun().inner().downcast_ref::<UserFunction>());
            function.map(UserFunction::start).transpose()?;
            Ok(TreeNodeRecursion::Continue)
        })?;
        Ok(expr)
    }

    /// Whether users' code has passed a limit, so that its errors say nothing of their rows.
    pub fn is_spent(&self) -> bool {
        self.host.is_spent.load(Relaxed)
    }
}

impl Drop for Evaluator {
    fn drop(&mut self) {
        self.host.is_cancelled.store(true, Relaxed);
    }
}
