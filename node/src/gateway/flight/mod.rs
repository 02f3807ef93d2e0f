//! Arrow Flight SQL, for ADBC and JDBC.
//!
//! A statement's handle and its ticket are the statement itself, with its parameters. So any node
//! takes either, neither needs closing, and whoever sends one is held to their own key.

mod metadata;
mod parameters;
mod portable;
mod statement;

use std::sync::Arc;

use arrow_flight::{
    Action, FlightData, FlightDescriptor, FlightInfo, HandshakeRequest, HandshakeResponse, Ticket,
    flight_service_server::FlightServiceServer,
    sql::{
        server::{FlightSqlService, PeekableFlightDataStream},
        *,
    },
};
use axum::body::Body;
use futures::{
    FutureExt, StreamExt,
    stream::{self, BoxStream},
};
use http::StatusCode;
use tonic::{Code, Request, Response, Status, Streaming};
use tower::ServiceExt;

use self::statement::Statement;
use super::{Shared, keyring, listener::Answerer, visit::Visit};
use crate::{Error, ErrorKind, Peer, error::Doing};

const METHODS: [&str; 10] = [
    "DoAction",
    "DoExchange",
    "DoGet",
    "DoPut",
    "GetFlightInfo",
    "GetSchema",
    "Handshake",
    "ListActions",
    "ListFlights",
    "PollFlightInfo",
];

type Reply<T> = Result<Response<T>, Status>;
type Data = BoxStream<'static, Result<FlightData, Status>>;

/// The calls of one key.
struct Calls {
    shared: Arc<Shared>,
    peer: Peer,
}

fn status(error: Error) -> Status {
    let code = match error.kind() {
        ErrorKind::Denied => Code::PermissionDenied,
        ErrorKind::NotFound => Code::NotFound,
        ErrorKind::Unavailable | ErrorKind::Stopped => Code::Unavailable,
        ErrorKind::ConditionFailed => Code::Aborted,
        ErrorKind::Cancelled => Code::Cancelled,
        ErrorKind::Damaged => Code::DataLoss,
        ErrorKind::Unknown => Code::Unknown,
        // A job that fails for no fault of the swarm's fails for its script's or its data's.
        _ => Code::InvalidArgument,
    };
    Status::new(code, error.to_string())
}

pub fn answerer(shared: &Arc<Shared>) -> Answerer {
    let shared = shared.clone();
    Arc::new(move |request| answer(shared.clone(), request).boxed())
}

async fn answer(shared: Arc<Shared>, request: http::Request<Body>) -> http::Response<Body> {
    let (visit, method) =
        (Visit::of(request.extensions()), request.uri().path().rsplit('/').next());
    if let Some(method) = method.filter(|it| METHODS.contains(it)) {
        visit.operation.get_or_init(|| method.into());
    }
    let response =
        match shared.keyring.admit(request.headers(), &visit).await.doing("check the key") {
            Ok(Some(peer)) => {
                let Ok(response) =
                    FlightServiceServer::new(Calls { shared, peer }).oneshot(request).await;
                response.map(Body::new)
            }
            Ok(None) => Status::unauthenticated(
                "give an access key as the user name, and its secret as the password",
            )
            .into_http(),
            Err(error) => status(error).into_http(),
        };
    if let Some(error) = Status::from_header_map(response.headers()) {
        let status = visit.status.get_or_init(|| match error.code() {
            Code::Ok => StatusCode::OK,
            Code::Unauthenticated => StatusCode::UNAUTHORIZED,
            Code::PermissionDenied => StatusCode::FORBIDDEN,
            Code::Unimplemented => StatusCode::NOT_IMPLEMENTED,
            Code::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
            Code::Unknown | Code::Internal | Code::DataLoss => StatusCode::INTERNAL_SERVER_ERROR,
            _ => StatusCode::BAD_REQUEST,
        });
        if matches!(*status, StatusCode::SERVICE_UNAVAILABLE | StatusCode::INTERNAL_SERVER_ERROR) {
            visit.failure.get_or_init(|| error.message().into());
        }
    }
    response
}

/// Each of `metadata` is a command whose answer is one batch, with the names of its two calls.
macro_rules! service {
    (metadata { $($command:ty: $info:ident $get:ident;)* } $($calls:tt)*) => {
        #[tonic::async_trait]
        impl FlightSqlService for Calls {
            $(
                async fn $info(&self, command: $command, request: Request<FlightDescriptor>) -> Reply<FlightInfo> {
                    metadata::info(command, request.into_inner())
                }

                async fn $get(&self, command: $command, _: Request<Ticket>) -> Reply<Data> {
                    metadata::data(command, &self.peer).await
                }
            )*
            $($calls)*
        }
    };
}

service! {
    metadata {
        CommandGetSqlInfo: get_flight_info_sql_info do_get_sql_info;
        CommandGetXdbcTypeInfo: get_flight_info_xdbc_type_info do_get_xdbc_type_info;
        CommandGetCatalogs: get_flight_info_catalogs do_get_catalogs;
        CommandGetDbSchemas: get_flight_info_schemas do_get_schemas;
        CommandGetTables: get_flight_info_tables do_get_tables;
        CommandGetTableTypes: get_flight_info_table_types do_get_table_types;
        CommandGetPrimaryKeys: get_flight_info_primary_keys do_get_primary_keys;
        CommandGetExportedKeys: get_flight_info_exported_keys do_get_exported_keys;
        CommandGetImportedKeys: get_flight_info_imported_keys do_get_imported_keys;
        CommandGetCrossReference: get_flight_info_cross_reference do_get_cross_reference;
    }

    type FlightService = Self;

    /// The token is the key itself, so it is good on every node, and ends with a revocation.
    async fn do_handshake(&self, request: Request<Streaming<HandshakeRequest>>) -> Reply<BoxStream<'static, Result<HandshakeResponse, Status>>> {
        let bearer = format!("Bearer {}", keyring::token(request.metadata().as_ref()).unwrap_or_default());
        let mut response = Response::new(stream::iter([Ok(HandshakeResponse::default())]).boxed());
        response.metadata_mut().insert("authorization", bearer.parse().map_err(internal)?);
        Ok(response)
    }

    async fn get_flight_info_statement(&self, query: CommandStatementQuery, request: Request<FlightDescriptor>) -> Reply<FlightInfo> {
        self.info(Statement::new(query.query), request.into_inner()).await
    }

    async fn get_flight_info_prepared_statement(&self, query: CommandPreparedStatementQuery, request: Request<FlightDescriptor>) -> Reply<FlightInfo> {
        self.info(Statement::of_handle(&query.prepared_statement_handle)?, request.into_inner()).await
    }

    async fn do_get_statement(&self, ticket: TicketStatementQuery, _: Request<Ticket>) -> Reply<Data> {
        self.rows(Statement::of_handle(&ticket.statement_handle)?).await
    }

    async fn do_put_statement_update(&self, update: CommandStatementUpdate, _: Request<PeekableFlightDataStream>) -> Result<i64, Status> {
        self.update(Statement::new(update.query)).await
    }

    async fn do_action_create_prepared_statement(&self, query: ActionCreatePreparedStatementRequest, _: Request<Action>) -> Result<ActionCreatePreparedStatementResult, Status> {
        self.prepare(Statement::new(query.query)).await
    }

    async fn do_put_prepared_statement_query(&self, query: CommandPreparedStatementQuery, request: Request<PeekableFlightDataStream>) -> Result<DoPutPreparedStatementResult, Status> {
        let statement = Statement::of_handle(&query.prepared_statement_handle)?.bind(request.into_inner()).await?;
        Ok(DoPutPreparedStatementResult { prepared_statement_handle: Some(statement.handle()) })
    }

    async fn do_put_prepared_statement_update(&self, update: CommandPreparedStatementUpdate, request: Request<PeekableFlightDataStream>) -> Result<i64, Status> {
        self.update(Statement::of_handle(&update.prepared_statement_handle)?.bind(request.into_inner()).await?).await
    }

    async fn do_action_close_prepared_statement(&self, _: ActionClosePreparedStatementRequest, _: Request<Action>) -> Result<(), Status> {
        Ok(())
    }

    async fn register_sql_info(&self, _: i32, _: &SqlInfo) {}
}

fn internal(error: impl std::fmt::Display) -> Status {
    Status::internal(error.to_string())
}

fn invalid(error: impl std::fmt::Display) -> Status {
    Status::invalid_argument(error.to_string())
}
